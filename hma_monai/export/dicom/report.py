"""A prediction as a structured report, after the standard's template for measurement reports (TID 1500)."""

from collections.abc import Sequence

from highdicom import sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset
from pydicom.sr.coding import Code

from ...data.images.headers import MANUFACTURER
from .case import RESEARCH_ONLY, Case, Output, file_with, stable_uid
from .source import Source

_SERIES_NUMBER = 9001
_SCHEME = "99HMAMONAI"
_CONTAINS, _MODIFIES = sr.RelationshipTypeValues.CONTAINS, sr.RelationshipTypeValues.HAS_CONCEPT_MOD
_NO_UNITS = Code("1", "UCUM", "no units")
_SUBTITLE = Code("121050", "DCM", "Equivalent Meaning of Concept Name")
_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")


def _own(meaning: str) -> Code:
    """For what the standard has no code for."""
    return Code(meaning.upper().replace(" ", "_")[:16], _SCHEME, meaning)


_POSITIVE, _NEGATIVE = Code("10828004", "SCT", "Positive"), Code("260385009", "SCT", "Negative")
_DECISIONS = {True: _POSITIVE, False: _NEGATIVE, None: _own("No decision")}
_SETS = {"positive": _POSITIVE, "negative": _NEGATIVE, "either": _own("Either"), "neither": _own("Neither")}


def structured_report(case: Case, here: Sequence[Source], elsewhere: Sequence[Source]) -> Dataset:
    """For the study of the images `here`. Those `elsewhere` are in the patient's other studies."""
    model, references = case.model, [source.reference for source in (*here, *elsewhere)]
    device = sr.DeviceObserverIdentifyingAttributes(stable_uid(model.fingerprint), model.name, MANUFACTURER)
    context = sr.ObservationContext(
        observer_device_context=sr.ObserverContext(sr.CodedConcept("121007", "DCM", "Device"), device)
    )
    groups = [_group(output, case.uid(here, "output", output.name), references) for output in case.outputs]
    root = sr.MeasurementReport(context, Code("363679005", "SCT", "Imaging procedure"), groups)[0]
    algorithm = sr.AlgorithmIdentification(model.name, model.version, [f"SHA-256 of the weights: {model.sha256}"])
    measurements = root.ContentSequence[-1]
    measurements.ContentSequence = sr.ContentSequence([*algorithm, *measurements.ContentSequence])
    subtitle = sr.TextContentItem(_SUBTITLE, RESEARCH_ONLY, _MODIFIES)
    root.ContentSequence = sr.ContentSequence([subtitle, *root.ContentSequence, _in_words(case)])
    for element in root.iterall():
        if element.keyword == "ContinuityOfContent":  # or a viewer may run the items together as one sentence
            element.value = "SEPARATE"
    report = sr.EnhancedSR(
        evidence=references,
        content=root,
        series_instance_uid=case.uid(here, "report series"),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=case.uid(here, "report"),
        instance_number=1,
        is_complete=True,
        series_description="AI report, research only",
        coding_schemes=[CodingSchemeIdentificationItem(_SCHEME, responsible_organization=MANUFACTURER)],
        **case.equipment(),
    )
    return file_with(report, here[0])


def _group(output: Output, uid: str, references: Sequence[Dataset]) -> sr.MeasurementsAndQualitativeEvaluations:
    figures = {"Probability": output.probability, "Threshold": output.threshold, "Zero-shot score": output.score}
    evaluations = [sr.QualitativeEvaluation(_own("Decision"), _DECISIONS[output.positive])]
    if output.conformal_set:
        evaluations.append(sr.QualitativeEvaluation(_own("Prediction set"), _SETS[output.conformal_set]))
    return sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(uid, output.name),
        measurements=[
            sr.Measurement(_own(name), float(f"{value:.6g}"), _NO_UNITS)
            for name, value in figures.items()
            if value is not None
        ],
        qualitative_evaluations=evaluations,
        source_images=[sr.SourceImageForMeasurementGroup(each.SOPClassUID, each.SOPInstanceUID) for each in references],
    )


def _in_words(case: Case) -> sr.ContainerContentItem:
    texts = [
        *(("Abstention", reason) for reason in case.reasons()),
        *(("Result", line) for line in case.summary()),
        ("Result is for", case.scope()),
        *(("Model note", note) for note in case.model.notes),
    ]
    container = sr.ContainerContentItem(_EVALUATIONS, relationship_type=_CONTAINS)
    container.ContentSequence = sr.ContentSequence(
        [sr.TextContentItem(_own(name), text, _CONTAINS) for name, text in texts]
    )
    return container
