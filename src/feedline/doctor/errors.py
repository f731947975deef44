"""Why a diagnosis, or a part of it, could not be made."""


class DiagnosisError(RuntimeError):
    """Its text is all that the user needs to see."""


class NoAnswer(DiagnosisError):
    """Loading has taken longer than it was given. `place` is where it stood, if that is known."""

    def __init__(self, seconds: float, place: object) -> None:
        super().__init__(f"no answer in {seconds:.3g} s" + (f", at {place}" if place else ""))

    def as_hang(self) -> DiagnosisError:
        return DiagnosisError(f"loading hangs: {self}. If it is only slow, allow more seconds.")
