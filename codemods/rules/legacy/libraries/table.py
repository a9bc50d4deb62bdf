"""What libraries have removed, under the first release that lacks it.

| Entry | Meaning |
|---|---|
| `"a.old": "b.new"` | A name or a module has moved. The new one may also be a builtin or a constant. |
| `"a.old(x, y)": "b.new({y}, {x})"` | A call with exactly these arguments is rewritten. |
| `"a.f(old=)": "new="` | A keyword has another name. With `""` it is dropped; `old=True` matches one value. |
| `"a.Maker().old": "a.Maker().new"` | A method of what `a.Maker` returns has another name. |

Prefer a replacement that old releases have too. For other cases, see `recent`, `differs` and `by_hand`.
"""

from codemods.rules.legacy.libraries.changes import Change, by_hand, differs, recent

_ABSTRACT = """Awaitable Callable Collection Container Generator Hashable ItemsView Iterable Iterator KeysView
    Mapping MutableMapping MutableSequence MutableSet Reversible Sequence Set Sized ValuesView"""
_SCHEDULERS = """ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR ExponentialLR LambdaLR
    LinearLR MultiStepLR MultiplicativeLR OneCycleLR PolynomialLR ReduceLROnPlateau StepLR"""
_FILTERS = """binary_closing binary_dilation binary_erosion binary_opening closing dilation erosion opening"""
_TEXT_MODELS = "albert auto bart bert distilbert electra gpt2 longformer roberta t5 xlm xlm_roberta xlnet"
_ADAMW = differs(
    "torch.optim.AdamW", "adds `eps` after the bias correction, not before it", "eps=1e-6", "weight_decay=0.0"
)
_WEIGHTS = by_hand("take the address from the model's weights, as in `ResNet18_Weights.IMAGENET1K_V1.url`")
_FFT = by_hand("use the functions in `torch.fft`, which take and return complex tensors")
_READ_IMAGE = by_hand("use `numpy.array(PIL.Image.open(path))`")
_RESCALES = "it also scaled values other than uint8 to the range from 0 to 255"
_CHANNELS: dict[str, str | Change] = {
    "True": recent("channel_axis=-1"),
    "False": "",
    "": by_hand("pass `channel_axis=-1` for an image with channels"),
}

REMOVED: dict[str, dict[str, str | Change]] = {
    "torch 1.0": {
        "torch.utils.ffi": by_hand("port the extension to `torch.utils.cpp_extension`"),
        "torch.utils.serialization.load_lua": by_hand("read the file with the package torchfile"),
    },
    "torch 1.2": {
        "torch.gesv": by_hand("`torch.linalg.solve(A, B)` returns the solution of `gesv(B, A)`"),
        "torch.potrf": by_hand("use `torch.linalg.cholesky`, whose default is the lower triangle"),
    },
    "torch 1.8": {"torch.rfft": _FFT, "torch.irfft": _FFT, "torch.ifft": _FFT},
    "torch 1.9": {
        "torch._six.container_abcs": "collections.abc",
        "torch._six.int_classes": "int",
        "torch._six.PY3": "True",
        "torch.autograd.gradcheck.zero_gradients": by_hand("set the tensor's `grad` to None"),
    },
    "torch 1.13": {
        "torch.eig": by_hand("use `torch.linalg.eig`, which returns complex tensors"),
        "torch.lstsq": by_hand("use `torch.linalg.lstsq`, which takes its arguments in the other order"),
        "torch.matrix_rank(input)": "torch.linalg.matrix_rank({input})",
        "torch.solve": by_hand("`torch.linalg.solve(A, B)` returns the solution of `solve(B, A)`"),
    },
    "torch 2.0": {
        "torch._six": by_hand("use Python's own names"),
        "torch._six.inf": "math.inf",
        "torch._six.nan": "math.nan",
        "torch._six.string_classes": "(str, bytes)",
        "torch.symeig": by_hand("use `torch.linalg.eigh` with `UPLO='U'`"),
    },
    "torch 2.3": {"torch._utils._accumulate": "itertools.accumulate"},
    "torch 2.7": {f"torch.optim.lr_scheduler.{name}(verbose=)": "" for name in _SCHEDULERS.split()},
    "torchvision 0.3": {"torchvision.datasets.LSUN(db_path=)": "root="},
    "torchvision 0.11": {
        f"torchvision.transforms.functional._{name}": f"torchvision.transforms.functional.{name}"
        for name in ("get_image_num_channels", "get_image_size")
    },
    "torchvision 0.13": {
        "torchvision.models.utils.load_state_dict_from_url": "torch.hub.load_state_dict_from_url",
        "torchvision.transforms.RandomSizedCrop": "torchvision.transforms.RandomResizedCrop",
        "torchvision.transforms.Scale": "torchvision.transforms.Resize",
    },
    "torchvision 0.14": {
        "torchvision.transforms.RandomAffine(fillcolor=)": "fill=",
        "torchvision.transforms.RandomAffine(resample=)": "interpolation=",
        "torchvision.transforms.RandomRotation(resample=)": "interpolation=",
    },
    "torchvision 0.15": {
        **{f"torchvision.models.{it}.model_urls": _WEIGHTS for it in ("densenet", "resnet", "vgg")},
        "torchvision.utils.make_grid(range=)": "value_range=",
        "torchvision.utils.save_image(range=)": "value_range=",
    },
    "torchvision 0.17": {
        "torchvision.transforms.functional_tensor": recent("torchvision.transforms._functional_tensor"),
    },
    "NumPy 1.23": {"numpy.alen": "len", "numpy.asscalar(a)": "{a}.item()"},
    "NumPy 1.24": {
        "numpy.complex": "complex",
        "numpy.float": "float",
        "numpy.histogram(normed=)": "density=",
        "numpy.int": "int",
        "numpy.object": "object",
        "numpy.str": "str",
        "numpy.typeDict": "numpy.sctypeDict",
        "numpy.unicode": "str",
    },
    "NumPy 1.24 until 2.0": {"numpy.bool": "bool", "numpy.long": "int"},
    "NumPy 2.0": {
        **{f"numpy.{name}": "numpy.inf" for name in ("Inf", "Infinity", "PINF", "infty")},
        "numpy.NAN": "numpy.nan",
        "numpy.NINF": "(-numpy.inf)",
        "numpy.NaN": "numpy.nan",
        "numpy.VisibleDeprecationWarning": recent("numpy.exceptions.VisibleDeprecationWarning"),
        "numpy.alltrue": "numpy.all",
        "numpy.asfarray(a)": "numpy.asarray({a}, dtype=float)",
        "numpy.asfarray": by_hand("use `numpy.asarray` with a floating-point `dtype`"),
        "numpy.bool8": "numpy.bool_",
        "numpy.cfloat": "numpy.complex128",
        "numpy.complex_": "numpy.complex128",
        "numpy.cumproduct": "numpy.cumprod",
        "numpy.float_": "numpy.float64",
        "numpy.int0": "numpy.intp",
        "numpy.issubsctype": by_hand("use `numpy.issubdtype`, and pass it an array's `dtype`"),
        "numpy.lib.pad": "numpy.pad",
        "numpy.mat": "numpy.asmatrix",
        "numpy.math": "math",
        "numpy.product": "numpy.prod",
        "numpy.round_": "numpy.round",
        "numpy.sometrue": "numpy.any",
        "numpy.string_": "numpy.bytes_",
        "numpy.unicode_": "numpy.str_",
    },
    "NumPy 2.4": {
        "numpy.in1d(ar1, ar2)": "numpy.isin({ar1}, {ar2}).ravel()",
        "numpy.in1d": by_hand("use `numpy.isin`, and flatten its result"),
        "numpy.trapz": recent("numpy.trapezoid"),
    },
    "PyYAML 6.0": {
        "yaml.load(stream)": "yaml.load({stream}, Loader=yaml.FullLoader)",
        "yaml.load_all(stream)": "yaml.load_all({stream}, Loader=yaml.FullLoader)",
    },
    "Pillow 9.0": {"PIL.PILLOW_VERSION": "PIL.__version__"},
    "Pillow 10.0": {
        "PIL.Image.ANTIALIAS": "PIL.Image.LANCZOS",
        "PIL.Image.CUBIC": "PIL.Image.BICUBIC",
        "PIL.Image.LINEAR": "PIL.Image.BILINEAR",
        "PIL.ImageDraw.Draw().textsize": by_hand("use the last two numbers of `textbbox((0, 0), text)`"),
        "PIL.ImageFont.load_default().getsize": by_hand("use the last two numbers of `getbbox(text)`"),
        "PIL.ImageFont.truetype().getsize": by_hand("use the last two numbers of `getbbox(text)`"),
    },
    "SciPy 1.3": {
        "scipy.misc.comb": "scipy.special.comb",
        "scipy.misc.factorial": "scipy.special.factorial",
        "scipy.misc.imread": _READ_IMAGE,
        "scipy.misc.imresize": by_hand(f"use Pillow's `resize`, which takes the width first; {_RESCALES}"),
        "scipy.misc.imrotate": by_hand(f"use Pillow's `rotate`; {_RESCALES}"),
        "scipy.misc.imsave": by_hand(f"use `PIL.Image.fromarray(array).save(path)`; {_RESCALES}"),
        "scipy.misc.logsumexp": "scipy.special.logsumexp",
        "scipy.misc.toimage": by_hand(f"use `PIL.Image.fromarray`; {_RESCALES}"),
        "scipy.ndimage.imread": _READ_IMAGE,
    },
    "SciPy 1.13": {
        f"scipy.signal.{name}": f"scipy.signal.windows.{name}"
        for name in ("blackman", "gaussian", "hamming", "hann", "kaiser", "triang", "tukey")
    },
    "SciPy 1.14": {
        "scipy.integrate.cumtrapz": "scipy.integrate.cumulative_trapezoid",
        "scipy.integrate.simps": by_hand("use `simpson`, which differs for an even number of samples"),
        "scipy.integrate.trapz": "scipy.integrate.trapezoid",
        "scipy.interpolate.interp2d": by_hand("use `RectBivariateSpline` or `RegularGridInterpolator`"),
    },
    "scikit-image 0.16": {"skimage.io.imread(as_grey=)": "as_gray="},
    "scikit-image 0.18": {
        f"skimage.measure.{module}{old}": f"skimage.metrics.{new}"
        for module in ("", "simple_metrics.")
        for old, new in (
            ("compare_mse", "mean_squared_error"),
            ("compare_psnr", "peak_signal_noise_ratio"),
            ("compare_ssim", "structural_similarity"),
        )
    },
    "scikit-image 0.19": {
        "skimage.color.grey2rgb": "skimage.color.gray2rgb",
        "skimage.color.rgb2grey": "skimage.color.rgb2gray",
        "skimage.draw.circle(r, c, radius)": "skimage.draw.disk(({r}, {c}), {radius})",
        "skimage.draw.circle(r, c, radius, shape)": "skimage.draw.disk(({r}, {c}), {radius}, shape={shape})",
        # For code that renamed `circle` to `disk` and kept the old arguments.
        "skimage.draw.disk(r, c, radius)": "skimage.draw.disk(({r}, {c}), {radius})",
        "skimage.draw.disk(r, c, radius, shape)": "skimage.draw.disk(({r}, {c}), {radius}, shape={shape})",
        "skimage.morphology.watershed": "skimage.segmentation.watershed",
        "skimage.util.pad": "numpy.pad",
    },
    "scikit-image 0.21": {
        **{f"skimage.morphology.{name}(selem=)": recent("footprint=") for name in _FILTERS.split()},
        **{
            f"skimage.{name}(multichannel={value})": new
            for name in ("filters.gaussian", "metrics.structural_similarity", "transform.rescale")
            for value, new in _CHANNELS.items()
        },
    },
    "scikit-learn 0.20": {
        "sklearn.cross_validation.train_test_split": "sklearn.model_selection.train_test_split"
    },
    "scikit-learn 0.23": {
        "sklearn.externals.joblib": "joblib",
        "sklearn.utils.linear_assignment_": by_hand(
            "use `scipy.optimize.linear_sum_assignment`, which returns rows and columns, not pairs"
        ),
    },
    "scikit-learn 1.0": {"sklearn.cluster.KMeans(n_jobs=)": ""},
    "scikit-learn 1.4": {"sklearn.preprocessing.OneHotEncoder(sparse=)": recent("sparse_output=")},
    "scikit-learn 1.7": {"sklearn.manifold.TSNE(n_iter=)": recent("max_iter=")},
    "matplotlib 3.2": {"matplotlib.pyplot.hist(normed=)": "density="},
    "matplotlib 3.3": {"matplotlib.use(warn=)": ""},
    "matplotlib 3.11": {
        "matplotlib.cm.get_cmap": "matplotlib.pyplot.get_cmap",
        "matplotlib.pyplot.cm.get_cmap": "matplotlib.pyplot.get_cmap",
    },
    "transformers 4.0": {
        f"transformers.{part}_{model}": recent(f"transformers.models.{model}.{part}_{model}")
        for part in ("configuration", "modeling", "tokenization")
        for model in _TEXT_MODELS.split()
        if part != "tokenization" or model not in ("electra", "longformer")  # gone again in 5.0
    },
    "transformers 4.46": {"transformers.TrainingArguments(evaluation_strategy=)": recent("eval_strategy=")},
    "transformers 4.50": {
        "transformers.AdamW": _ADAMW,
        "transformers.optimization.AdamW": _ADAMW,
        "torch.optim.AdamW(correct_bias=True)": "",
        "torch.optim.AdamW(correct_bias=)": by_hand("torch's AdamW always corrects the bias"),
        "torch.optim.AdamW(no_deprecation_warning=)": "",
    },
    "transformers 5.0": {
        "transformers.AutoModelWithLMHead": by_hand("use `AutoModelForCausalLM` or the class for your task"),
        "transformers.Trainer(tokenizer=)": recent("processing_class="),
        "transformers.TrainingArguments(overwrite_output_dir=)": "",
        "transformers.file_utils.PYTORCH_PRETRAINED_BERT_CACHE": by_hand("leave `cache_dir` at its default"),
        "transformers.file_utils.cached_property": "functools.cached_property",
    },
    "Python 3.0": {
        "cPickle": "pickle",
        "itertools.ifilter": "filter",
        "itertools.imap": "map",
        "itertools.izip": "zip",
        "itertools.izip_longest": "itertools.zip_longest",
        "sys.maxint": "sys.maxsize",
        "urllib.urlretrieve": "urllib.request.urlretrieve",
    },
    "Python 3.8": {"cgi.escape": by_hand("use `html.escape`"), "time.clock": "time.perf_counter"},
    "Python 3.9": {
        "base64.decodestring": "base64.decodebytes",
        "base64.encodestring": "base64.encodebytes",
        "fractions.gcd": "math.gcd",
        "json.load(encoding=)": "",
        "json.loads(encoding=)": "",
        "threading.Thread().isAlive": "threading.Thread().is_alive",
    },
    "Python 3.10": {f"collections.{name}": f"collections.abc.{name}" for name in _ABSTRACT.split()},
    "Python 3.11": {"inspect.getargspec": by_hand("use `inspect.getfullargspec`, which has more fields")},
    "Python 3.12": {
        "configparser.SafeConfigParser": "configparser.ConfigParser",
        "imp": by_hand("use `importlib`"),
        "imp.reload": "importlib.reload",
    },
    "Python 3.13": {"pipes.quote": "shlex.quote"},
}
