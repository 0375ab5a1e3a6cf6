# Will a household redeem a coupon of a campaign that it was sent? The Complete Journey tables (84.51°, as packaged by
# Boehmke and Mortimer; CC0) do not ship with dmlx. Copy this file into the folder that has them as Parquet.
#
#   dmlx run redemptions.yaml --out run
#   dmlx predict run/models/logistic.dmlx campaigns.parquet --keep campaign_id --keep household_id --out scores \
#     --table descriptions=campaign_descriptions.parquet --table demographics=demographics.parquet \
#     --table purchases=transactions.parquet --table redemptions=coupon_redemptions.parquet
name: coupon-redemptions
seed: 0

tables:
  descriptions: campaign_descriptions.parquet
  demographics: demographics.parquet
  purchases: transactions.parquet
  redemptions: coupon_redemptions.parquet
  outcomes: # This gives only the target, so scoring does not ask for it.
    path: coupon_redemptions.parquet
    steps:
      - aggregate: {}
        by: [campaign_id, household_id]

data:
  path: campaigns.parquet # a row for each campaign and each household that was sent it
  steps:
    - join: descriptions
      on: campaign_id
    - join: demographics
      on: household_id
    - join: outcomes
      on: [campaign_id, household_id]
      indicator: redeemed
    - join_history: purchases
      on: household_id
      time: start_date
      event_time: transaction_timestamp
      window: 90 days
      aggregates:
        baskets: ln(1 + count(DISTINCT basket_id))
        spend: ln(1 + coalesce(sum(sales_value), 0))
        coupon_share: avg(coupon_disc > 0)
    - join_history: redemptions
      on: household_id
      time: start_date
      event_time: redemption_date
      aggregates:
        earlier_redemptions: ln(1 + count(*))
  filter: start_date < '2017-12-28' # The last campaign is left for scoring.
  derive: {days: end_date - start_date}
  target: redeemed
  features: [campaign_type, days, age, income, household_size, baskets, spend, coupon_share, earlier_redemptions]

models:
  logistic: {type: LogisticRegression}
  boosting: {type: GradientBoostingClassifier}

evaluate: # The gap lets a campaign end before its outcomes are trained on. Most last under seven weeks.
  cv: {type: TimeSeriesSplit, n_splits: 3, column: start_date, as_feature: false, gap: 7 weeks}
  metrics: [roc_auc, average_precision]
