"""What the workers of ``dmlx run`` need. Their fork server imports this module, and nothing else does."""

from contextlib import suppress
from importlib import import_module

from dmlx import garbage, names

_MODULES = ("dmlx.engine.worker_setup", "dmlx.engine.cluster_backend", "dmlx.pipeline.checks")
_DASHBOARD = "distributed.dashboard.worker"  # a worker starts without it if Bokeh is missing

garbage.claim_process()
with garbage.lasting_imports():
    for _module in (*_MODULES, *names.ESTIMATORS.values()):
        import_module(_module)
    with suppress(ImportError):
        import_module(_DASHBOARD)
