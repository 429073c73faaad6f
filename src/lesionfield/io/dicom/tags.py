"""The attributes that are parsed from each file. All others are skipped."""

from dataclasses import dataclass

from pydicom.datadict import keyword_dict


@dataclass(frozen=True)
class PrivateTag:
    """A private (vendor-specific) attribute.

    Attributes:
        group: Its group.
        offset: The last byte of its element number. The byte before is the block that `creator` reserves.
        vr: Its value representation, which files in implicit VR leave out.
        creator: The private creator, in upper case.
        manufacturer: Prefixes of the Manufacturer value, in upper case.
    """

    group: int
    offset: int
    vr: str
    creator: str
    manufacturer: str | tuple[str, ...]


SIEMENS, UIH = ("SIEMENS", "CPS", "CTI"), ("UIH", "UNITED")

GE_SCAN_TIME = PrivateTag(0x0009, 0x0D, "DT", "GEMS_PETD_01", "GE")
GE_B = PrivateTag(0x0043, 0x39, "IS", "GEMS_PARM_01", "GE")
GE_COMPONENT = PrivateTag(0x0043, 0x2F, "SS", "GEMS_PARM_01", "GE")
GE_DIRECTION_KIND = PrivateTag(0x0043, 0x30, "SS", "GEMS_PARM_01", "GE")
GE_GRADIENT = tuple(PrivateTag(0x0019, offset, "DS", "GEMS_ACQU_01", "GE") for offset in (0xBB, 0xBC, 0xBD))
GE_RECEIVER_GAINS = tuple(PrivateTag(0x0019, offset, "SS", "GEMS_ACQU_01", "GE") for offset in (0x8A, 0x8B))
PHILIPS_TO_SUV = PrivateTag(0x7053, 0x00, "DS", "PHILIPS PET PRIVATE GROUP", "PHILIPS")
PHILIPS_TO_BQML = PrivateTag(0x7053, 0x09, "DS", "PHILIPS PET PRIVATE GROUP", "PHILIPS")
PHILIPS_B = PrivateTag(0x2001, 0x03, "FL", "PHILIPS IMAGING DD 001", "PHILIPS")
PHILIPS_DIRECTION = PrivateTag(0x2001, 0x04, "CS", "PHILIPS IMAGING DD 001", "PHILIPS")
PHILIPS_SCALE = PrivateTag(0x2005, 0x0E, "FL", "PHILIPS MR IMAGING DD 001", "PHILIPS")
PHILIPS_FRAME = PrivateTag(0x2005, 0x0F, "SQ", "PHILIPS MR IMAGING DD 005", "PHILIPS")
SIEMENS_DECAY_TIME = PrivateTag(0x0071, 0x22, "DT", "SIEMENS MED PT", SIEMENS)
SIEMENS_TILES = PrivateTag(0x0019, 0x0A, "US", "SIEMENS MR HEADER", SIEMENS)
SIEMENS_B = PrivateTag(0x0019, 0x0C, "IS", "SIEMENS MR HEADER", SIEMENS)
SIEMENS_DIRECTIONALITY = PrivateTag(0x0019, 0x0D, "CS", "SIEMENS MR HEADER", SIEMENS)
SIEMENS_GRADIENT = PrivateTag(0x0019, 0x0E, "FD", "SIEMENS MR HEADER", SIEMENS)
SIEMENS_CSA = PrivateTag(0x0029, 0x10, "OB", "SIEMENS CSA HEADER", SIEMENS)
UIH_B = PrivateTag(0x0065, 0x09, "FD", "IMAGE PRIVATE HEADER", UIH)
UIH_GRADIENT = PrivateTag(0x0065, 0x37, "FD", "IMAGE PRIVATE HEADER", UIH)
UIH_TILE_COUNT = PrivateTag(0x0065, 0x50, "DS", "IMAGE PRIVATE HEADER", UIH)
UIH_TILES = PrivateTag(0x0065, 0x51, "SQ", "IMAGE PRIVATE HEADER", UIH)

PRIVATE_BLOCKS = range(0x10, 0x100)  # PS3.5 7.8.1

_STANDARD_KEYWORDS = """
    FileMetaInformationGroupLength MediaStorageSOPClassUID MediaStorageSOPInstanceUID TransferSyntaxUID
    SpecificCharacterSet SOPClassUID SOPInstanceUID ImageType Modality Manufacturer ManufacturerModelName
    PatientID PatientName PatientBirthDate PatientSex PatientSize PatientWeight
    StudyInstanceUID StudyDate SeriesInstanceUID SeriesNumber SeriesDescription FrameOfReferenceUID
    SeriesDate SeriesTime AcquisitionDate AcquisitionTime AcquisitionDateTime TimezoneOffsetFromUTC
    InstanceNumber AcquisitionNumber TemporalPositionIdentifier TriggerTime ImageComments
    NominalPercentageOfRespiratoryPhase NominalPercentageOfCardiacPhase
    ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness SpacingBetweenSlices
    Rows Columns NumberOfFrames SamplesPerPixel PhotometricInterpretation
    BitsAllocated BitsStored PixelRepresentation RescaleSlope RescaleIntercept RescaleType
    ModalityLUTSequence LossyImageCompression SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence
    Units SUVType SeriesType CorrectedImage DecayCorrection FrameReferenceTime ActualFrameDuration
    AttenuationCorrected DecayCorrected DecayCorrectionDateTime RealWorldValueMappingSequence
    RadiopharmaceuticalInformationSequence ReconstructionMethod ConvolutionKernel
    DiffusionBValue DiffusionDirectionality DiffusionGradientOrientation MRDiffusionSequence
    ScanningSequence SequenceName PulseSequenceName EchoTime MagneticFieldStrength ComplexImageComponent
    NumberOfAverages
"""
_PRIVATE_TAGS = [value for value in list(globals().values()) if isinstance(value, PrivateTag)]
_PRIVATE_TAGS += GE_GRADIENT + GE_RECEIVER_GAINS

PARSED_TAGS = frozenset(
    {keyword_dict[keyword] for keyword in _STANDARD_KEYWORDS.split()}
    | {tag.group << 16 | block for tag in _PRIVATE_TAGS for block in PRIVATE_BLOCKS}
    | {tag.group << 16 | block << 8 | tag.offset for tag in _PRIVATE_TAGS for block in PRIVATE_BLOCKS}
)
