# Will a flight leave late? The features come from two further tables: its airport's departures in the hours before,
# and its aircraft's earlier flights. Both are made from the sample, which stands in for tables of your own.
#
#   dmlx predict RUN/models/boosting.dmlx sample:flights --table departures=sample:flights --table arrivals=sample:flights --out scores
name: late-departures
seed: 0

tables:
  departures:
    path: sample:flights
    filter: dep_delay IS NOT NULL AND month <= 3
    derive: # A delay is known only once the flight has left.
      left_at: time_hour + to_minutes(minute + dep_delay::BIGINT)
  arrivals:
    path: sample:flights
    filter: arr_delay IS NOT NULL AND month <= 3
    derive:
      landed_at: time_hour + to_minutes(minute + (dep_delay + air_time)::BIGINT + 60)

data:
  path: sample:flights
  steps:
    - derive: {asked_at: time_hour - INTERVAL 1 HOUR}
    - join_history: departures
      on: origin
      time: asked_at
      event_time: left_at
      window: [2 hours, 1 day]
      aggregates:
        departures: count(*)
        mean_delay: avg(dep_delay)
    - join_history: arrivals
      on: tailnum
      time: asked_at
      event_time: landed_at
      aggregates:
        last_delay: last(arr_delay)
        hours_on_ground: date_diff('hour', max(landed_at), asked_at)
  filter: dep_delay IS NOT NULL AND month <= 3
  derive: {late: dep_delay > 15}
  target: late
  features: [hour, carrier, origin, distance, departures_2_hours, mean_delay_2_hours, departures_1_day, mean_delay_1_day,
             last_delay, hours_on_ground]

models:
  boosting: {type: GradientBoostingClassifier}

evaluate:
  cv: {type: TimeSeriesSplit, n_splits: 3, column: time_hour, as_feature: false}
  metrics: [roc_auc, log_loss]
