# How late is each airline, and how sure is that? No model is needed, only the bootstrap.
name: delays-by-carrier

data:
  path: sample:flights
  filter: arr_delay IS NOT NULL
  derive:
    late: arr_delay > 15
    date: make_date(2013, month, day)
  # One storm delays a whole day's flights, so a resample draws days. Drawing rows would give intervals far too narrow.
  groups: date

bootstrap:
  mean delay:
    statistic: mean
    column: arr_delay
    by: carrier
    method: BCa
  share late:
    statistic: mean
    column: late
    by: carrier
  usual and long delays:
    statistic: quantile
    column: arr_delay
    q: [0.5, 0.9]
    by: origin
  United against Delta:
    statistic: difference_of_means
    column: arr_delay
    between: carrier
    first: UA
    second: DL
