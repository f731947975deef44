import multiprocessing

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "fork" in multiprocessing.get_all_start_methods():
    # torch's loader, the oracle, cannot pickle the tests' lambdas. Other methods are asked for.
    multiprocessing.set_start_method("fork", force=True)
    # Without it, each worker would spend seconds on importing torch.
    multiprocessing.set_forkserver_preload(["feedline"])
