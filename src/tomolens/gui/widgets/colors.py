"""Finding colors, shared by the canvas and the panels."""

from tomolens.core.finding import Finding

_NO_VERDICT_COLOR = "#c3c7cf"

# Bright enough to draw over tissue. A text label accompanies each, so color is never the only cue.
_VERDICT_COLORS = {
    "benign": "#3ecf8e",
    "indeterminate": "#ffc23d",
    "malignant": "#ff6b6b",
    "out of scope": _NO_VERDICT_COLOR,
}
_UNSCORED_COLOR = "#5cc8ff"
_CANDIDATE_COLOR = "#c9a0ff"


def get_marker_color(finding: Finding) -> str:
    """Return the color of a box or a slider marker, which distinguishes candidates from accepted lesions."""
    return _CANDIDATE_COLOR if finding.candidate else get_finding_color(finding)


def get_finding_color(finding: Finding) -> str:
    if finding.score and not finding.score.is_lesion_recognized:
        return _NO_VERDICT_COLOR
    return _VERDICT_COLORS.get(finding.verdict, _CANDIDATE_COLOR if finding.candidate else _UNSCORED_COLOR)
