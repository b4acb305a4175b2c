"""The model card: the text that describes a model and its limitations to users."""

import string

from tomolens.core.stack_info import StackInfo
from tomolens.models.calibration import UNKNOWN_IMAGE_TYPE, CalibratedImageType
from tomolens.models.manifest import ModelManifest, replace_control_characters

DUKE_COLLECTION = "BCS-DBT"

_TYPE_LABELS = {"dbt": "DBT", "mammogram": "mammograms", UNKNOWN_IMAGE_TYPE: "images of unknown type"}
_ACQUISITION_LABELS = {
    "film": "scanned film",
    "digital": "digital mammograms",
    "synthetic_2d": "synthetic 2-D mammograms",
    "unstated": "mammograms of unstated origin",
}


class ModelCard(ModelManifest):
    """A manifest with methods that describe it in text. It adds no field."""

    def headline(self) -> list[str]:
        """Return the measured AUC as one line of text per image type."""
        return [
            f"AUC on {self._get_population_label(image_type)}: {result.auc:.2f} "
            f"(95% interval {result.interval[0]:.2f} to {result.interval[1]:.2f}; {result.patients} patients)"
            for image_type, result in self.results.items()
        ] or ["The AUC could not be measured."]

    def list_limitations(self) -> list[str]:
        limitations = [
            "Research use only. This is not a medical device.",
            *self.list_general_notes(),
            *filter(None, map(self._get_chance_note, self.results)),
            *map(self.describe_calibration, self.calibration.lines),
            f"It was trained on these kinds of finding only: {', '.join(self.kinds)}.",
        ]
        if self.cistm and self.cistm.slices == 1:
            limitations.append("Its CISTM was trained on single slices and uses one slice.")
        if self.quality:
            limitations.append("Quality measures similarity to synthetic distortions, not clinical adequacy.")
        return limitations + self._list_detector_limitations()

    def list_detection_results(self) -> list[str]:
        """Return the detector's measured sensitivities as one line of text per image type."""
        lines = []
        for image_type, result in self.detector.results.items() if self.detector else ():
            points = "; ".join(
                f"{point.sensitivity:.2f} ({point.interval[0]:.2f} to {point.interval[1]:.2f}) "
                f"at {point.false_marks_per_image:g}"
                for point in result.sensitivities
            )
            lines.append(
                f"Detection sensitivity on {self._get_population_label(image_type)}, with 95% intervals, "
                f"by false marks per {'slice' if result.single_slices and image_type == 'dbt' else 'image'}: "
                f"{points} ({result.lesions} lesions, {result.patients} patients)."
            )
        return lines

    def describe_calibration(self, image_type: CalibratedImageType | None) -> str:
        """Describe the calibration population and the verdict thresholds for `image_type`."""
        calibration, platt = self.calibration, self.calibration.get_parameters(image_type)
        cohort = f"biopsied lesions of which {platt.prevalence:.0%} were cancers, not a screening population"
        if (image_type := image_type or UNKNOWN_IMAGE_TYPE) not in calibration.lines:
            return f"Calibrated on images of another type: {cohort}. No verdict is given."
        benign = "Too few cancers were held out for it ever to say benign"
        if platt.benign_below is not None:
            benign = f"Benign is under about {platt.benign_below:.2f}, "
            benign += f"for a sensitivity of {calibration.sensitivity:.0%}"
        malignant = "too few benign lesions were held out for it to say malignant"
        if platt.malignant_from is not None:
            malignant = f"malignant is from about {platt.malignant_from:.2f}, "
            malignant += f"for a specificity of {calibration.specificity:.0%}"
        text = f"Calibrated for {self._get_population_label(image_type)} on {cohort}. {benign}; {malignant}."
        if platt.collection:
            text += f" A verdict requires a header that names {platt.collection}."
        if platt.acquisitions:
            text += " Other kinds of mammogram get shrunk probabilities and no verdict."
        return text

    def list_acquisition_notes(self, info: StackInfo) -> list[str]:
        """Return a warning if the calibration was fitted on another acquisition or collection than `info`."""
        platt = self.calibration.lines.get("mammogram")
        if not (platt and info.acquisition) or platt.supports_verdict(info.acquisition, info.collection):
            return []
        population = self._get_population_label("mammogram")
        if platt.covers_acquisition(info.acquisition):
            return [
                f"The model was calibrated on {population}, and this file does not name that collection. "
                "Probabilities and error rates shift between collections, so no verdict is given."
            ]
        return [
            f"The model was measured on {population}, not on {_ACQUISITION_LABELS[info.acquisition]}, so its "
            f"AUC does not apply. The probability is shrunk towards {platt.prevalence:.2f}, and no verdict "
            "is given."
        ]

    def describe_unchecked_overlap(self) -> str:
        """Return a warning if `find_training_patients` cannot cover all training patients, or else ""."""
        if self.patients and not self.unchecked_models:
            return ""
        identities = ", ".join(self.unchecked_models if self.patients else [self.identity])
        warning = (
            f"Overlap with the training patients of {identities} cannot be checked: "
            "patient ID hashes are kept only in the run directory that trained a model."
        )
        if self.public_collections:
            warning += (
                f" The training data includes the public collections {', '.join(self.public_collections)}, "
                "so results on those collections may be optimistic."
            )
        return warning

    def to_markdown(self) -> str:
        """Return the complete card. Markdown in the manifest's text fields is escaped."""
        components = []
        if self.fusion:
            components.append(f"Ensemble: the {self.fusion.aggregate} of {', '.join(self.fusion.backbones)}.")
        if self.quality:
            components.append(f"TomoQA: {self.quality.backbone} on {self.quality.patches} patches.")
        if self.cistm:
            weight = f"{1 - self.calibration.fusion_weight:.0%} of the weight in the malignancy probability"
            components.append(f"CISTM, with {weight}." if self.fusion else "CISTM alone.")
        if self.detector:
            components.append(f"Lesion detector: {self.detector.settings.backbone}.")
        details = (f"{key}: {value}" for key, value in self.about.items() if value)
        sections = {
            "Results": [
                *self.headline(),
                f"Measured by {self.validation}, on held-out patients.",
                *self.list_detection_results(),
            ],
            "Limits": [*self.list_limitations(), self.describe_unchecked_overlap()],
            "Components": components,
            "Data and licence": [self.credit, self.licence, *details],
        }
        lines = [f"# {_escape_markdown(self.identity)}"]
        for title, items in sections.items():
            lines += ["", f"## {title}", "", *(f"- {_escape_markdown(item)}" for item in items if item)]
        return "\n".join(lines)

    def list_general_notes(self) -> list[str]:
        notes = ["Its networks started from random weights, which is meant for tests."] * self.random_start
        return notes + ["It was trained on synthetic images."] * self.synthetic_data

    def list_score_notes(self, image_type: CalibratedImageType | None) -> list[str]:
        """Return the limitations that apply to every score of an image of `image_type`."""
        if (image_type or UNKNOWN_IMAGE_TYPE) in self.calibration.lines:
            notes = [self._get_chance_note(image_type or UNKNOWN_IMAGE_TYPE)]
        else:
            type_note = (
                f"The model was not trained on {_TYPE_LABELS[image_type]}."
                if image_type
                else "The image's type is unknown, so the most cautious calibration was used."
            )
            notes = [type_note, *map(self._get_chance_note, self.results)]
        return [*self.list_general_notes(), *filter(None, [*notes, self.get_quality_note(image_type)])]

    def get_quality_note(self, image_type: CalibratedImageType | None) -> str:
        """Return a warning if TomoQA was not trained on `image_type`, or else ""."""
        if not (self.quality and image_type) or {image_type, UNKNOWN_IMAGE_TYPE} & set(self.quality_types):
            return ""
        return f"TomoQA was not trained on {_TYPE_LABELS[image_type]}, so a low quality indicates no defect."

    def _get_population_label(self, image_type: CalibratedImageType) -> str:
        """Name the images of `image_type` that the model was measured on."""
        platt = self.calibration.lines.get(image_type)
        if not (platt and platt.acquisitions):
            return _TYPE_LABELS[image_type]
        # The images of a named collection have a known origin, even if their files do not state it.
        names = [name for name in platt.acquisitions if not (platt.collection and name == "unstated")]
        label = " and ".join(_ACQUISITION_LABELS[name] for name in names) or _TYPE_LABELS[image_type]
        return f"{label} from {platt.collection}" if platt.collection else label

    def _list_detector_limitations(self) -> list[str]:
        if not self.detector:
            return []
        text = "Its detector misses lesions: no candidate, or no recognized lesion, does not exclude cancer."
        if not self.detector.results:
            text += " Its sensitivity was not measured."
        elif (result := self.detector.results.get("dbt")) and result.single_slices:
            text += " On DBT it was measured on single slices; a volume has more false marks."
        return [text]

    def _get_chance_note(self, image_type: CalibratedImageType) -> str:
        if (result := self.results.get(image_type)) and result.interval[0] <= 0.5:
            return f"On {_TYPE_LABELS[image_type]} the model has not been shown to do better than chance."
        return ""


def _escape_markdown(text: str) -> str:
    """Markdown renders any ASCII punctuation after a backslash literally."""
    line = " ".join(replace_control_characters(text).split())
    return "".join(f"\\{character}" if character in string.punctuation else character for character in line)
