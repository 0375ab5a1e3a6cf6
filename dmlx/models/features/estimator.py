"""The base class of the models that generate features: trees, ensembles of them, and linear models."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import rules
from dmlx.data.columns import Column
from dmlx.data.dataset import Dataset, Inputs, load_dataset, named_features
from dmlx.data.plain_rows import PlainRows
from dmlx.data.table import Table
from dmlx.errors import ParameterError
from dmlx.models.base import Estimator
from dmlx.models.compiled import compiled
from dmlx.models.features.generated import GeneratedFeatures, PlainGenerator
from dmlx.models.features.offset import offset_name, read_offsets, refuse_standardised, with_offset
from dmlx.models.features.planning import FeaturePlan, plan_features
from dmlx.models.features.request import Family, FeatureRequest

FEATURE_RULES = {"generate_features": rules.BOOLEAN, "text_features": rules.COLUMNS}


class GeneratingModel(Estimator):
    """A model whose features may differ from the user's columns. It generates none without `generate_features`.

    `columns_` are always the user's columns. The model's own arithmetic refers to `_feature_columns`, and it passes the
    rows that it predicts for through `_feature_rows`.
    """

    _family: ClassVar[Family]

    generated_: GeneratedFeatures  # only if the features differ from the columns
    _feature_plan: FeaturePlan | None = None  # only during a fit

    def check_params(self) -> None:
        super().check_params()
        text = getattr(self, "text_features", None)
        if text is not None and len(text) and not vars(self)["generate_features"]:
            raise ParameterError("text_features needs generate_features=True.", "text_features")

    def _feature_inputs(self, inputs: Inputs, keeps_columns: bool = False) -> tuple[Inputs, Any]:
        """With `keeps_columns`, only a table with useful free text gets generated features."""
        # The trees of an ensemble share its bins, so it generates their features.
        is_member = inputs.shared_features is not None
        generates = getattr(self, "generate_features", False) and not (is_member and self._family == "trees")
        offset = getattr(self, "offset", None)
        if not generates and offset is None:
            return super()._feature_inputs(inputs)
        request = self._feature_request(inputs)
        names = inputs.feature_names
        if offset is not None:
            offset = offset_name(offset, inputs)
            if offset in (*request.categorical, *(request.text or ())):
                raise ParameterError(f"The offset column {offset!r} cannot be a category or a text.", "offset")
            refuse_standardised(inputs, offset)
            inputs = with_offset(inputs, offset, self._has_identity_link)
        plan = plan_features(inputs, request) if generates else None
        if plan is not None and keeps_columns and not plan.has_text:
            plan = plan.without_generators(inputs)
        if plan is None and offset is None:
            return super()._feature_inputs(inputs)
        plan = plan or FeaturePlan([], inputs.table.select([*inputs.feature_names, *inputs.role_columns]), names, {})
        self._feature_plan = plan if offset is None else plan.with_offset(offset, names)
        categorical = [name for name in request.categorical if name not in plan.replaced]
        inputs = replace(inputs, table=plan.table, shared_features=None, carried=plan.carried)
        if is_member:  # only a model with shared features may be fitted on a single class
            data = load_dataset(inputs, None, bins=getattr(self, "max_bins", 0), categorical=categorical)
            inputs = replace(inputs, shared_features=data.features)
        return inputs, categorical

    def _feature_request(self, inputs: Inputs) -> FeatureRequest:
        assert self._target_use is not None
        params = vars(self)
        names = inputs.feature_names
        if inputs.shared_features is None:
            categorical = named_features(params["categorical_features"], names, "categorical_features")
        else:
            categorical = [feature.column.name for feature in inputs.shared_features if feature.use == "categorical"]
            categorical = [name for name in categorical if not pa.types.is_string(inputs.table.schema.field(name).type)]
        text = None
        if params["text_features"] is not None:
            text = tuple(named_features(params["text_features"], names, "text_features"))
            if both := [name for name in text if name in categorical]:
                message = f"Column {both[0]!r} is in both text_features and categorical_features."
                raise ParameterError(message, "text_features")
        class_weight = self._class_weight(inputs)
        class_weight = tuple(class_weight.items()) if isinstance(class_weight, dict) else class_weight
        seed = params["random_state"] or 0
        return FeatureRequest(self._family, self._target_use, tuple(categorical), text, seed, class_weight)

    def _class_weight(self, inputs: Inputs) -> Any:
        """Return the parameter `class_weight` as `load_dataset` takes it."""
        return getattr(self, "class_weight", None)

    def _keep_columns(self, data: Dataset) -> None:
        if (plan := self.__dict__.pop("_feature_plan", None)) is None:
            super()._keep_columns(data)
        else:
            self.columns_, self.generated_ = plan.result(data)

    @property
    def _generated(self) -> GeneratedFeatures | None:
        return vars(self).get("generated_")

    @property
    def _feature_columns(self) -> list[Column]:
        return self.columns_ if self._generated is None else self.generated_.features

    def _feature_rows(self, rows: Any) -> Any:
        """Return Arrow rows or `PlainRows` of the user's columns as rows of the model's features."""
        if self._generated is None:
            return rows
        return self._plain_generator(rows) if isinstance(rows, PlainRows) else self.generated_.add_to_rows(rows)

    @property
    def _has_log_link(self) -> bool:
        """Whether a prediction is the exponential of the raw score."""
        return False

    @property
    def _has_identity_link(self) -> bool:
        return self._target_use == "response" and not self._has_log_link

    @property
    def _offset_position(self) -> int | None:
        """The position in `columns_` of the column that is added to the raw score, if there is one."""
        kinds = [] if self._generated is None else self.generated_.kinds
        return kinds.index("offset") if "offset" in kinds else None

    def _offsets(self, rows: Any) -> np.ndarray:
        """Return the offsets of Arrow rows or `PlainRows` of the user's columns."""
        assert self._offset_position is not None
        return read_offsets(rows, self.columns_, self._offset_position)

    def _plus_offsets(self, scores: np.ndarray, rows: Any) -> np.ndarray:
        """Return raw `scores`, as (rows, outputs), with any offsets added."""
        return scores if self._offset_position is None else scores + self._offsets(rows)[:, None]

    def _feature_table(self, table: Table) -> Table:
        """Return a lazy table of the user's columns with the model's generated features."""
        return table if self._generated is None else self.generated_.add_to_table(table)

    @property
    def _plain_generator(self) -> PlainGenerator:
        return compiled(self, PlainGenerator, self.columns_, self.generated_)

    def _takes_plain_rows(self) -> bool:
        return self._generated is None or self._plain_generator.is_usable

    def _by_column(self, amounts: np.ndarray) -> np.ndarray:
        """Return the sum for each of the user's columns of `amounts`, which has one for each feature."""
        if self._generated is None:
            return amounts
        features, columns, shares = self.generated_.origins(self.columns_)
        return np.bincount(columns, amounts[features] * shares, len(self.columns_))

    @property
    def left_out_(self) -> list[str]:
        """The columns that the model does not use, since they showed no effect on the target."""
        columns = self.columns_
        if self._generated is None:
            return []
        used = {*self.generated_.origins(columns)[1].tolist(), self._offset_position}
        return [column.name for position, column in enumerate(columns) if position not in used]

    @property
    def feature_kinds_(self) -> pd.Series:
        """Whether each feature was used as "ordered", as "categorical", as free "text" or as the "offset"."""
        if self._generated is None:
            return super().feature_kinds_
        return pd.Series(self.generated_.kinds, self.input_columns, name="kind")
