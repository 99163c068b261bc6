"""The messages that QNN and the programs around it print, each with its H-code and its remedy.

They come from public reports against ExecuTorch, ONNX Runtime, Genie, mllm and AI Hub, from
the sources of LiteRT, MNN and llama.cpp, and from provoking the backend.
 Patterns ignore case, and their named groups fill in the meaning.
"""

from __future__ import annotations

import enum
import functools
import re

import attrs


class Weight(enum.IntEnum):
    """A cause says why. A symptom says only what failed, and a number not even that."""

    CAUSE = 0
    SYMPTOM = 1
    NUMBER = 2


@attrs.frozen
class Failure:
    """One of an op, `is_of_an_op`, is followed in the log by a line that names the op."""

    code: str
    meaning: str
    signs: str
    remedies: tuple[str, ...] = ()
    weight: Weight = Weight.CAUSE
    is_of_an_op: bool = False

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.signs, re.IGNORECASE)


def _op(code: str, meaning: str, signs: str, *remedies: str, vague: bool = False) -> Failure:
    weight = Weight.SYMPTOM if vague else Weight.CAUSE
    return Failure(code, meaning, signs, (*remedies, _ASK_ABOUT_THE_GRAPH), weight, True)


def _cause(code: str, meaning: str, signs: str, *remedies: str) -> Failure:
    return Failure(code, meaning, signs, remedies)


def _symptom(code: str, meaning: str, signs: str, *remedies: str) -> Failure:
    return Failure(code, meaning, signs, remedies, Weight.SYMPTOM)


_ASK_ABOUT_THE_GRAPH = "`npuc explain MODEL --soc SOC`, on the ONNX or QNN JSON, may repair it"
_SAME_SDK = "take every library, the stub and the skel from one SDK release"
_OWN_SOC = "compile the model again with --soc set to the device's own SoC"
_LESS_VTCM = (
    "it may ask for more VTCM than the phone grants, which can be less than the chip has: "
    "compile with a smaller --vtcm (`vtcm_mb` in other tools)"
)
_SHARD = "shard the graph: `npuc compile --max-shard-size`, or ExecuTorch's `--num_sharding`"
_SMALLER = "compile with a smaller --max-shard-size or --context, or with 4-bit weights"
MORE_LOG = (
    "the reason may be in lines that this log lacks: ONNX Runtime shows QNN's own errors only when "
    "verbose, and an app only in logcat"
)
_SKEL = (
    "the skel must come from lib/hexagon-vNN/unsigned, for the chip's own HTP version",
    "ADSP_LIBRARY_PATH must name its folder; folders there are separated by ';', not ':'",
    _SAME_SDK,
)
_DECLARE = "an app must declare libcdsprpc.so with <uses-native-library>"
_TILES = "make the op's tensors smaller, above all their last axis, or allow it more VTCM"

_REFUSALS = (
    _op(
        "H012",
        "{op} needs HTP v{wanted} or later, and the chip has v{found}",
        r"incorrect value (?P<found>6[5-9]|[78]\d), expected >= ?(?P<wanted>6[89]|[78]\d)\b",
        "this is usually two 16-bit operands: give the weights, or the KV cache, 8 bits",
    ),
    _op(
        "H011",
        "{op} computes in floats, and the chip has no float unit",
        r"soc ?model doesn.t support fp16|fp16 (is )?not supported on (this )?soc",
        "quantize the model, or choose a SoC with a float unit: `npuc socs` lists them",
    ),
    _op(
        "H020",
        "{op} has a tensor with offset {found}, where it must be {wanted}",
        r"incorrect value (?P<found>-?\d+), expected equal to (?P<wanted>-32768|-128)\b",
        "quantize that operand symmetrically",
    ),
    _op(
        "H021",
        "{op} needs its result to be encoded in a certain way",
        r"incorrect/missing quantization|mismatching quant|quant\w* param\w* .*(mismatch|not equal)"
        r"|incorrect value -\d+, expected equal to -\d+"
        r"|incorrect value \d\.\d+, expected (equal to )?\d\.\d+",
        "give the result the input's encoding, or the one that the line expects",
    ),
    _op(
        "H022",
        "{op} takes no scales for each channel or block",
        r"does not support (per-channel|block-quant|.* quant tensor)"
        r"|incorrect quantization encoding|\b(LP)?BQ is not supported",
        "give the tensor one scale, or a weight one for each channel",
    ),
    _op(
        "H023",
        "a tensor's scale is infinite, negative or not a number",
        r"has a bad scale|invalid scale|scale.* is (inf|nan)\b",
        "an infinite value, often a mask, reached calibration: make it finite, and calibrate again",
    ),
    _op(
        "H010",
        "{op} cannot take these types",
        r"unsupported input/output datatypes|have mismatching datatypes|has incorrect datatype"
        r"|none of the combinations match|lookup in \d+ tensor types failed",
        "one tensor is usually left in float, or is 64-bit or boolean",
    ),
    _op(
        "H030",
        "{op} cannot take a tensor of {rank} axes",
        r"(has incorrect rank |invalid tensor rank\()(?P<rank>\d+)",
        "reshape around the op: most take one axis to four, and none takes six",
    ),
    _op(
        "H031",
        "{op} has a parameter, size or offset of {found}, where the HTP wants {wanted}",
        r"has incorrect value (?P<found>-?[\d.]*\d), expected (equal to )?(?P<wanted>.*[^.\s])",
    ),
    _op(
        "H031",
        "{op} has a parameter that the HTP does not take",
        r"param\[\d+\] has incorrect value|has incorrect value -?[\d.]+\s*$",
    ),
    _op(
        "H031",
        "{op} needs one of its operands to be a constant",
        r"received non-static",
    ),
    _op(
        "H002",
        "the HTP does not implement {op}",
        r"opvalidator not found|op validator \S+ failed 4005|could not find op package"
        r"|operators? of type `?(?P<type>\w+)`? are not supported by qnn ep"
        r"|\[qnn partitioner op support\]: \S+ \| no node visitor"
        r"|no translation registered for op type (?P<source_op>\w+)",
        "write it with other ops, or register its op package",
    ),
    _op(
        "H002",
        "MNN's QNN backend does not implement {op}",
        r"MNN_QNN: (not registered|don.t support) type",
        "export the model without that fused op, or run that part on the CPU",
    ),
    _op(
        "H006",
        "{op} has a size that is open, and QNN needs them all fixed",
        r"dynamic (shape|tensor|dimension)s? (is|are) not supported|cannot get shape",
        "give the inputs fixed sizes: `npuc explain MODEL.onnx --dim NAME=SIZE --fix` does",
    ),
    _op(
        "H001",
        "{op} is malformed",
        r"wrong number of (inputs|outputs|parameters)|null for mandatory"
        r"|incorrect (in|out)put\[\d+\]"
        r"|incorrect rank for|dimension \d+ at index \d+ not equal|op config was not well formed"
        r"|mismatching (dim|shape|rank)|(dimensions?|shapes?) .*(not broadcast|incompatible)",
        "the exporter gave it operands, shapes or parameters that do not fit: often a wrong layout",
    ),
    _op(
        "H040",
        "{op} does not fit VTCM: it needs {needed}, of {available}",
        r"requires (?P<needed>0x[\da-f]+) bytes of tcm.* size of (?P<available>0x[\da-f]+)",
        _TILES,
    ),
    _op("H040", "{op} does not fit VTCM", r"not sufficiently tiled to fit in tcm", _TILES),
    _op(
        "H050",
        "finalize could not build {op}",
        r"could not create op|no properties registered for|could not prepare op",
        "the HTP has no kernel for its types, its shape or its neighbours: try other types",
    ),
    _op(
        "H060",
        "Qualcomm's compiler refused {op}, and this log does not say why",
        r"failed to validate op |backendvalidateopconfig\(\) failed|failed to add node with err"
        r"|validatenativeops .* failed|was inserted using the nhwc format"
        r"|qnn op validation failed|validating node \S+ failed",
        vague=True,
    ),
    _op(
        "H005",
        "{op} was left to the CPU, and this log does not say why",
        r"\[qnn partitioner op support\]: \S+ \| false|node `[^`]+` is not supported",
        vague=True,
    ),
)

FAILURES = (
    *_REFUSALS,
    _cause(
        "H041",
        "the graph is too large: it needs {needed_kb}, and the limit is {limit_kb}",
        r"estimated allocation of (?P<needed_kb>\d+) kb, limit is (?P<limit_kb>\d+) kb",
        _SHARD,
    ),
    _symptom(
        "H041",
        "the graph is too large to be written out",
        r"serializ\w+:? (error )?memory usage too large|couldn.t insert overall len",
        _SHARD,
    ),
    _cause(
        "H070",
        "the binary is for HTP v{arch}, which this chip does not have",
        r"request feature arch with value (?P<arch>\d+) unsupported",
        _OWN_SOC,
    ),
    _cause(
        "H071",
        "the binary asks for more VTCM than the device grants",
        r"vtcm size with value \d+ unsupported|vtcm size.* (exceeds|greater than|is not supported)",
        _OWN_SOC,
        _LESS_VTCM,
    ),
    _cause(
        "H072",
        "the binary was made by a newer SDK than the one that loads it",
        r"newer context binary|can.t read future blob|binary version.* (newer|not supported)"
        r"|context binary .* is newer than the current sdk",
        "set QNN_SDK_ROOT to a newer SDK, or compile again with QNN_SDK_ROOT set to this one",
    ),
    _cause(
        "H073",
        "the NPU has no room for the model",
        r"failed to find available pd\b|failed to (map|allocate) (shared )?weights"
        r"|failed to map buffer|fastrpc[ _](memory map|mmap).*failed|smmu.*(map|mmap).*fail"
        r"|ggml-hex: .*(buffer mapping failed|failed to allocate buffer)",
        _SMALLER,
        "close other apps that use the NPU, which frees their memory a few seconds later",
    ),
    _cause(
        "H080",
        "the stub cannot load libcdsprpc, the system's link to the NPU",
        r"libcdsprpc\S* ?(not found|: cannot open|needed or dlopened)",
        f"on a phone, /vendor/lib64/libcdsprpc.so must exist and be readable; {_DECLARE}",
        "on Linux, install the board's FastRPC package",
    ),
    _cause(
        "H080",
        "QNN's x86 libraries need the system's {library}",
        r"(?P<library>lib(c\+\+|c\+\+abi|unwind)\.so\.1): cannot open",
        "install it: on Debian, libc++1 and libunwind-14 or later",
    ),
    _cause(
        "H080",
        "{library} is not where the program looks for it",
        r"(?P<library>(lib)?Qnn\w+(?<!Skel)\.(so|dll))\W{1,3}(not found|cannot open shared)",
        "put its folder on LD_LIBRARY_PATH; in an app, put it among the native libraries",
    ),
    _cause(
        "H081",
        "the stub and the skel come from different SDK releases",
        r"(stub|skel) lib id mismatch",
        _SAME_SDK,
    ),
    _cause(
        "H081",
        "a library is for another processor, or from another SDK release",
        r"libQnn\w+\.so.*(32-bit|ELFCLASS32|unexpected e_machine|EM_HEXAGON)"
        r"|unable to find a valid (system )?interface"
        r"|qnn api version.* (mismatch|is not supported)",
        _SAME_SDK,
        "libQnnSystem.so must be the one in lib/aarch64-android, not the NPU's own",
    ),
    _cause(
        "H083",
        "the phone allows this program no unsigned process on its NPU",
        r"unsigned pd .*not supported|failed to enable unsigned pd"
        r"|createunsignedpd failed|untrusted app.* signed pd"
        r"|(dspclient|fastrpc|adsprpc).*(open\w*|dup-ing).* permission denied",
        "try it from `adb shell`: some firmware lets the shell in, and no app",
        f"{_DECLARE}, and load the system's own, not a copy",
        "if the shell is refused too, only the phone's maker can open the NPU",
    ),
    _cause(
        "H084",
        "QNN does not recognize this machine's chip",
        r"no snapdragon soc detected|(unknown|unsupported) snapdragon (soc )?model"
        r"|unknown config socmodel|unsupported (soc ?model|htp arch)",
        "it needs a Snapdragon with a Hexagon NPU, and an SDK that is no older than the chip",
        "if the program names a SoC, check its number against `npuc socs --format json`",
    ),
    _cause(
        "H085",
        "the NPU restarted while it was in use",
        r"ssr detected|npu crashed|cdsp.* (subsystem )?restart",
        "load the model again; if it recurs, `adb logcat -s adsprpc` may say why",
    ),
    _cause(
        "H086",
        "the program was built without ExecuTorch's Qualcomm backend",
        r"backend qnnbackend is not registered",
        "build it with EXECUTORCH_BUILD_QNN=ON, and link qnn_executorch_backend",
    ),
    _cause(
        "H087",
        "a buffer does not match the graph's input or output",
        r"(tensor|buffer|clientbuf)\w* .*(size|data ?type|dimensions?) (mismatch|does ?n.?t match)"
        r"(?=.*(qnn|graph))|<E>.*(datasize|buffer size).*(mismatch|does ?n.?t match|less than)",
        "`npuc inspect BINARY` shows the types and shapes that the graph takes",
    ),
    _cause(
        "H088",
        "the configuration does not suit this version of Genie: see its `{key}`",
        r"(missing \w+ field|unknown \w+ config key): ?(?P<key>[\w-]+)",
        "take the configuration and libGenie.so from one SDK release",
    ),
    _symptom(
        "H080",
        "the stub, QNN's link to the NPU, did not load",
        r"(unable to load remote symbols|loadremotesymbols failed|failed in loading stub)",
        "libQnnHtpVNNStub.so, for the chip's own HTP version, must be on LD_LIBRARY_PATH",
        _DECLARE,
    ),
    _symptom(
        "H082",
        "llama.cpp's own skel, libggml-htp-vNN.so, did not load on the NPU",
        r"ggml-hex: .*failed to open session.*0x80000406",
        "ADSP_LIBRARY_PATH must name its folder before the first session opens",
        "on Windows it must be signed, as llama.cpp's guide for Snapdragon describes",
    ),
    _symptom(
        "H082",
        "the skel, the NPU's side of QNN, did not load",
        r"(failed|unable) to load skel|0x80000406|open failed for \S*Skel\.so",
        *_SKEL,
        "some firmware lets no unsigned code onto the NPU: `adb logcat -s adsprpc` says why",
    ),
    _symptom(
        "H082",
        "the NPU would not open a session: its skel did not load, or it has no room left",
        r"qnn_open failed",
        f"if a part of the model had loaded by then, it is room: {_SMALLER}",
        *_SKEL,
    ),
    _symptom(
        "H074",
        "QNN cannot read this as a context binary",
        r"failed to (interpret qnn|get) context binary(?! (size|with))"
        r"|failed to get context binary info",
        "it is damaged, or from a newer SDK: `npuc inspect FILE` tells which",
    ),
    _symptom(
        "H005",
        "some nodes were left to the CPU",
        r"fallback to cpu ep has been explicitly disabled|qnn ep.* unsupported nodes"
        r"|not assigned to the preferred execution providers",
        "`npuc explain MODEL.onnx --soc SOC` names them, and says why",
    ),
)


def _number(number: int, code: str, meaning: str, *remedies: str) -> tuple[int, Failure]:
    return number, Failure(code, f"QNN error {number}: {meaning}", "", remedies, Weight.NUMBER)


UNKNOWN = "H090"
NUMBERS = dict(
    (
        _number(1000, UNKNOWN, "something is not supported, and it does not say what", MORE_LOG),
        _number(
            1002,
            UNKNOWN,
            "the cause is unknown: this number ends most failures of finalize and of loading",
            MORE_LOG,
        ),
        _number(1003, UNKNOWN, "a call to the NPU failed, for an unknown reason", MORE_LOG),
        _number(
            1006,
            "H084",
            "QNN does not support this platform",
            "it needs a Snapdragon with a Hexagon NPU, and an SDK that is no older than the chip",
        ),
        *(
            _number(
                number,
                "H085",
                "QNN lost its connection to the NPU, which may have restarted",
                "run it again; if it recurs, `adb logcat -s adsprpc` may say why",
            )
            for number in (1007, 1011)
        ),
        _number(
            1008,
            "H081",
            "QNN's libraries do not belong together, or not to this chip",
            _SAME_SDK,
            "the stub, the skel and the configuration's `dsp_arch` must be for the chip's version",
        ),
        _number(1009, "H080", "QNN could not load one of its libraries", _SAME_SDK),
        _number(1100, UNKNOWN, "a general error, of unknown cause", MORE_LOG),
        _number(3110, "H060", "an op was refused", MORE_LOG, _ASK_ABOUT_THE_GRAPH),
        _number(4000, "H080", "the backend could not start, often for lack of the stub", _DECLARE),
        _number(4005, "H002", "QNN has no such op, or no such op package", _ASK_ABOUT_THE_GRAPH),
        _number(
            5000,
            "H074",
            "QNN refused the context binary as invalid",
            "it was usually made by a newer SDK than the one that loads it, or for another SoC",
            "`npuc inspect BINARY --soc SOC` shows what it was made for",
        ),
        _number(
            5004,
            "H072",
            "the context binary's version is not one that this QNN reads",
            "compile the model again with QNN_SDK_ROOT set to the SDK that runs it",
        ),
        *(
            _number(
                number,
                "H074",
                "the NPU could not take the context binary",
                _LESS_VTCM,
                "it may be for another HTP version: `npuc inspect BINARY --soc SOC` tells",
                "if the SoC is right, the binary may be too large: lower --max-shard-size",
            )
            for number in (5005, 5008)
        ),
        *(_number(n, UNKNOWN, "a graph could not be built", MORE_LOG) for n in (6000, 6020, 6022)),
        *(_number(n, "H060", "an op could not be added", MORE_LOG) for n in (6004, 6005, 6007)),
        _number(6001, UNKNOWN, "the graph's handle is invalid, as after a failed load", MORE_LOG),
        *(_number(n, UNKNOWN, "the graph's run was cut short", MORE_LOG) for n in (6031, 6033)),
        _number(7004, "H001", "a tensor's type, shape or encoding is invalid", MORE_LOG),
        _number(8003, "H073", "a buffer could not be mapped to the NPU", _SMALLER),
        _number(
            14001,
            "H082",
            "QNN could not open the NPU",
            "nearly always, the stub or the skel for the chip's HTP version is missing, or is not "
            "on LD_LIBRARY_PATH and ADSP_LIBRARY_PATH",
            "otherwise the SDK is older than the chip, or the firmware keeps the NPU to itself",
        ),
        _number(
            30010,
            "H074",
            "QNN cannot read this as a context binary",
            "it is damaged, or from a newer SDK: `npuc inspect FILE` tells which",
        ),
    )
)
NAMED_NUMBERS = {
    "QNN_COMMON_ERROR_MEM_ALLOC": 1002,
    "QNN_COMMON_ERROR_SYSTEM": 1003,
    "QNN_COMMON_ERROR_PLATFORM_NOT_SUPPORTED": 1006,
    "QNN_COMMON_ERROR_SYSTEM_COMMUNICATION": 1007,
    "QNN_COMMON_ERROR_INCOMPATIBLE_BINARIES": 1008,
    "QNN_OP_PACKAGE_ERROR_VALIDATION_FAILURE": 3110,
    "QNN_BACKEND_ERROR_CANNOT_INITIALIZE": 4000,
    "QNN_CONTEXT_ERROR_BINARY_VERSION": 5004,
    "QNN_CONTEXT_ERROR_CREATE_FROM_BINARY": 5005,
    "QNN_DEVICE_ERROR_INVALID_CONFIG": 14001,
}
