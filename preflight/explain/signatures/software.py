"""The installed software: libraries that are missing or clash, and code that is built at launch."""

from preflight.explain.signatures.signature import Signature, Weight, check_with
from preflight.records.result import Fix

_PACKAGES = check_with("python.packages", "see which package or library is at fault")
_OWN_LIBRARIES = (Fix("let torch load the libraries that came with it", paste="unset LD_LIBRARY_PATH"), _PACKAGES)
_REBUILD = (
    Fix(
        "build it again against the torch that is installed",
        paste="pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation PACKAGE",
    ),
    check_with("cuda.extensions", "find which extensions do not fit"),
)
_TOOLCHAIN = check_with("cuda.jit", "check the compilers; their own error is usually above this line")
_COMPILER = r"(?:(?:[\w-]+-)?(?:(?:g|nv|t|hip)?cc|(?:g|c|clang)\+\+|clang)(?:-[\d.]+)?|cl|ninja|ptxas)(?:\.(?i:exe))?"

SIGNATURES = (
    Signature(
        "shadowed-library",
        "another copy of a CUDA library is loaded in place of torch's own",
        (
            r"undefined symbol: _*nvJitLink",
            r"libcu(?:dnn|blas|sparse|solver|fft|pti)\w*\.so[\d.]*: (?:undefined symbol|symbol \S+,? version)",
            r"libtorch_(?:cuda|cpu)\w*\.so: (?:undefined )?symbol:? (?:nccl|cu[a-z]|nv)",
            r"libc10_cuda\.so: undefined symbol: cuda",
            r"cuDNN version incompatibility",
            r"_SUBLIBRARY_VERSION_MISMATCH",
            r"CUDNN_STATUS_VERSION_MISMATCH",
            r"Mismatched NCCL version",
        ),
        _OWN_LIBRARIES,
    ),
    Signature(
        "shadowed-library",
        "torch's libraries come from two installations",
        (r"libtorch_python\.so: undefined symbol", r"libshm\.so: undefined symbol"),
        _OWN_LIBRARIES,
        "likely",
    ),
    Signature(
        "shadowed-library",
        "two OpenMP runtimes are loaded",
        (r"OMP: Error #15: ", r"MKL_THREADING_LAYER=INTEL is incompatible with"),
        (Fix("install torch and NumPy from one source, pip or conda; or try", paste="export MKL_THREADING_LAYER=GNU"),),
    ),
    Signature(
        "shadowed-library",
        "cuDNN could not run a layer, as when a second copy of it is loaded",
        (r"was unable to find an engine to execute", r"_SUBLIBRARY_LOADING_FAILED"),
        (*_OWN_LIBRARIES, Fix("rule out a full GPU, with a smaller batch")),
        "possible",
        Weight.VAGUE,
    ),
    Signature(
        "abi",
        "bitsandbytes has no library for this CUDA",
        (
            r"libbitsandbytes_\w+\.(?:so|dll): (?:undefined symbol|cannot open)",
            r"CUDA Setup failed despite",
            r"Configured CUDA binary not found",
            r"ttempted to use bitsandbytes native library functionality",
            r"CUDA VERSION MISMATCH",
            r"object has no attribute 'c(?:quantize|dequantize|get_col_row|adam\d|int8_|get_managed_ptr)",
            r"name 'str2optimizer\w+' is not defined",
        ),
        (Fix("install a release that has one", paste="pip install -U bitsandbytes"), _PACKAGES),
        only_raised=True,  # it prints the same on import, in jobs that never use it
    ),
    Signature(
        "abi",
        "a package was built for another version of NumPy",
        (
            r"Numpy is not available",
            r"_ARRAY_API not found",
            r"compiled using NumPy 1\.x cannot be run",
            r"numpy\.(?:dtype|ndarray|ufunc) size changed",
            r"numpy\._?core\.multiarray failed to import",
            r"module compiled against A[BP]I version",
            r"Could not infer dtype of numpy\.(?:float|u?int)",
            r"expected np\.ndarray \(got numpy\.ndarray\)",
        ),
        (Fix("upgrade that package or torch, or go back to NumPy 1", paste='pip install "numpy<2"'), _PACKAGES),
        only_raised=True,
    ),
    Signature(
        "abi",
        "an extension was built for another torch, CUDA or system",
        (
            r"undefined symbol: ",
            r"GLIBC(?:XX)?_[\d.]+' not found",
            r"CXXABI_[\d.]+' not found",
            r"operator torch(?:vision|audio)::\w+ does not exist",
            r"Couldn't load custom C\+\+ ops",
            r"module 'torchvision' has no attribute 'extension'",
            r"were compiled with different CUDA",
            r"version mismatch! DeepSpeed ops were compiled",
            r"Error: lib(?:c10|torch|cu|nccl|nv)[\w.-]*\.so[\d.]*: cannot open shared object file",
            r"Error: DLL load failed while importing (?:\w*cuda\w*|_C|_ext):",
            r"Error: .{0,80}The specified procedure could not be found",
        ),
        _REBUILD,
    ),
    Signature(
        "abi",
        "an extension lacks its CUDA code",
        (
            r"xFormers wasn't buil[dt] with CUDA support",
            r"ot compiled with (?:GPU|CUDA) support",
            r"implementation for device cuda:\d+ not found",
            r"Could not run 'torchvision::\w+' with arguments from the 'CUDA' backend",
            r"No module named '(?:[\w.]+\._(?:C|ext)|\w+_cuda|amp_C)'",
            r"name '_C' (?:from|is not defined)",
        ),
        _REBUILD,
        only_raised=True,
    ),
    Signature(
        "build",
        "Python's C headers are missing, and code is built at launch",
        (r"Python\.h'?: No such file or directory", r"Python\.h' (?:file )?not found"),
        (Fix("install them for this version of Python", paste="apt install python3-dev"), _TOOLCHAIN),
    ),
    Signature(
        "build",
        "a compiler is missing, and code is built at launch",
        (
            r"Failed to find C(?:\+\+)? compiler",
            r"No working C\+\+ compiler found",
            r"Compiler: \S+ is not found",
            r"Ninja is required to load",
            r"Microsoft Visual C\+\+ [\d.]+ or greater is required",
            r"Could not (?:find|locate) (?:a supported )?(?:MSVC|Microsoft Visual C)",
            rf"Command '\['(?:which|where)', '{_COMPILER}'\]' returned non-zero",
            rf"Error: \[Errno (?:2|13|20)\] [\w ]+: '(?:[^']*/)?{_COMPILER}'",
            r"CUDA_HOME (?:environment variable is not set|does not exist)",
            r"Cannot find ptxas",
        ),
        (Fix("install it: build-essential, ninja, or the CUDA toolkit of torch's version for nvcc"), _TOOLCHAIN),
    ),
    Signature(
        "build",
        "the compiler does not suit this torch or GPU",
        (
            r"Unsupported gpu architecture",
            r"Unknown CUDA arch ",
            r"is not defined for option 'gpu-name'",
            r"mismatches the version that was used to compile",
            r"does not match the version torch was compiled with",
            r"unsupported (?:GNU|Microsoft Visual Studio) version",
            r"build PyTorch with a too old version of GCC",
        ),
        (
            Fix("use the CUDA toolkit of torch's version, and a gcc that it accepts", paste="export CUDA_HOME=..."),
            _TOOLCHAIN,
        ),
    ),
    Signature(
        "build",
        "code could not be built at launch",
        (
            r"Error building extension",
            r"ninja: build stopped",
            r"Unable to JIT load the \w+ op",
            r"C\+\+ compile error",
            r"Internal Triton PTX codegen error",
            r"PassManager::run failed",
            r"Cannot find a working triton installation",
            r"nvrtc: error: ",
            r"ld: cannot find -lcuda\b",  # DeepSpeed's harmless probes fail alike, on -laio and -lcufile
            rf"Command '\['(?:[^']*[/\\])?{_COMPILER}', .{{0,4000}}returned non-zero",
            r"Error: \S*torch_extensions\S+\.so: cannot open shared object file",
        ),
        (_TOOLCHAIN,),
    ),
    Signature(
        "system-library",
        "OpenCV needs a system library that is not installed",
        (r"Error: lib(?:GL|gthread-2\.0|glib-2\.0|SM|Xext|Xrender|xcb)\.so[\d.]*: cannot open shared object",),
        (
            Fix("install the usual ones", paste="apt install libgl1 libglib2.0-0 libsm6 libxext6 libxrender1"),
            Fix(
                "use the build that needs none", paste="pip uninstall opencv-python; pip install opencv-python-headless"
            ),
        ),
    ),
    Signature(
        "system-library",
        "a system library is not installed, or the loader does not find it",
        (
            r"error while loading shared libraries: ",
            r"Unable to load any of \{libcudnn",
            r"Could not load library lib\S+ Error: \S+: cannot open",
        ),
        (Fix("install the package that has it, or add its folder to LD_LIBRARY_PATH"), _PACKAGES),
    ),
    Signature(
        "system-library",
        "a system library is not installed, or the loader does not find it",
        (
            r"lib[\w.+-]+\.so[\d.]*: cannot open shared object file",
            r"not found in the system path \[",
            r"sndfile library not found",
            r"Could not load libtorchcodec",
            r"cannot load MPI library",
            r"Unable to load (?:EGL|OpenGL) library",
            r"Library not loaded: ",
            r"No module named '_(?:bz2|lzma|sqlite3|ctypes|ssl|tkinter)'",
            r"No such file or directory: 'ff(?:mpeg|probe)'",
        ),
        (Fix("install the package that has it, or add its folder to LD_LIBRARY_PATH"), _PACKAGES),
        only_raised=True,  # optional libraries are missed aloud
    ),
    Signature(
        "system-library",
        "Windows could not load a DLL",
        (
            r"DLL load failed",
            r"\[WinError (?:126|182|193|1114)\] .{0,200}\.dll",
            r"Could not find module '.{0,300}dependencies",
        ),
        (Fix("install the Visual C++ Redistributable, then install the package again"),),
        "likely",
        only_raised=True,
    ),
)

# For exceptions that no message names, so these are tried last.
BY_FRAME = (
    Signature(
        "build",
        "code could not be built at launch",
        (r"Error: ",),
        (_TOOLCHAIN,),
        "likely",
        frame=r"utils[/\\]cpp_extension\.py|op_builder[/\\]|triton[/\\]\w+[/\\]build\.py|_inductor[/\\]cpp_builder",
    ),
)
