"""Why a diagnosis, or a part of it, could not be made."""


class DiagnosisError(RuntimeError):
    """Its text is all that the user needs to see."""


class Stuck(DiagnosisError):
    """An experiment has not answered in time."""

    def __init__(self, seconds: float, place: object) -> None:
        super().__init__(f"no answer in {seconds:.3g} s" + (f", at {place}" if place else ""))


def hang(stuck: Stuck) -> DiagnosisError:
    return DiagnosisError(f"loading hangs: {stuck}. If it is only slow, allow more seconds.")


class NoMoreSteps(BaseException):
    """Thrown into an experiment whose script has ended, so that it finishes without the step."""
