"""Modulated deformable convolution, as a gather of samples and then a GEMM.

The input and the weights are first copied with their channels last, so that one position's
arithmetic and one wide load serve a run of channels. The samples form the *columns*: a row for each
output pixel, which holds each tap's channels in turn.

On a GPU a float32 factor is stored as three bfloat16 *parts* that add up to it. Splitting it once
there costs far less than splitting it in every tile, as a float32 `@` would.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule import tile
from ferrule.ops.annotations import DLPackTensor, Examples, Index, InputSpec, RawTensor, TensorT
from ferrule.ops.calls import reused
from ferrule.plugins.calling.access import direct

_PARTS = 3
_RUN = 8  # Adjacent channels that a thread moves at once. Rows are padded to this too, for TMA.
_COLUMN_BYTES = 128 << 20  # More pixels than fit in this are done in several passes.
_PASS_MULTIPLE = 128  # Of pixels.
_GPU_WORKERS = 4096  # Threads wanted for each SM. With fewer runs, threads split the taps.
_MOST_CTAS = 160  # Of a split product, which bounds the memory for its partial sums.
# Split-K pays for the kernel that adds up the sums if it spares each CTA this much to read.
_WORTH_SPLITTING = 256 << 10
_FAR = 1 << 29  # Beyond every position in a padded image.


@ferrule.plugin(namespace="ferrule")
class DeformConv2dPlugin:
    """A convolution of x [N, C, H, W] whose taps are moved by offset and scaled by mask."""

    x = ferrule.Input("float32", "float16", "bfloat16", ndim=4)
    weight = ferrule.Input(like="x", ndim=4)  # [O, C / groups, kh, kw]
    offset = ferrule.Input(like="x", ndim=4)  # [N, offset groups * kh * kw * 2, h, w]: y, then x
    bias = ferrule.Input(like="x", ndim=1, none_if_absent=False)
    mask = ferrule.Input(like="x", ndim=4, none_if_absent=False)  # As offset, one for each pair.
    stride_h: int = 1
    stride_w: int = 1
    pad_top: int = 0
    pad_left: int = 0
    pad_bottom: int = 0
    pad_right: int = 0
    dilation_h: int = 1
    dilation_w: int = 1

    def validate(self) -> None:
        for name, least, values in (
            ("a stride", 1, (self.stride_h, self.stride_w)),
            ("a padding", 0, (self.pad_top, self.pad_left, self.pad_bottom, self.pad_right)),
            ("a dilation", 1, (self.dilation_h, self.dilation_w)),
        ):
            for value in values:
                ferrule.require(
                    (value >= least) & (value <= 1 << 20),
                    f"{name} is from {least} to 2**20, not {value}",
                )

    def outputs(
        self,
        x: InputSpec,
        weight: InputSpec,
        offset: InputSpec,
        bias: InputSpec | None = None,
        mask: InputSpec | None = None,
    ) -> ferrule.TensorSpec:
        batch, channels, height, width = x.shape
        filters, group_channels, rows, columns = weight.shape
        groups, offset_groups = channels // group_channels, offset.shape[1] // (2 * rows * columns)
        ferrule.require(
            (groups > 0) & (groups * group_channels == channels) & (filters % groups == 0),
            f"x {x.shape} and weight {weight.shape} do not make whole groups of channels",
        )
        ferrule.require(
            (offset_groups > 0)
            & (offset_groups * 2 * rows * columns == offset.shape[1])
            & (channels % offset_groups == 0),
            f"offset {offset.shape} needs 2 x {rows} x {columns} channels for each offset group, "
            f"and the groups must divide the {channels} channels of x",
        )
        down = height + self.pad_top + self.pad_bottom - self.dilation_h * (rows - 1) - 1
        across = width + self.pad_left + self.pad_right - self.dilation_w * (columns - 1) - 1
        ferrule.require(
            (down >= 0) & (across >= 0),
            f"x {x.shape} with its padding is smaller than the dilated weight {weight.shape}",
        )
        pixels = (down // self.stride_h + 1, across // self.stride_w + 1)
        for name, tensor, expected in (
            ("offset", offset, (batch, offset.shape[1], *pixels)),
            ("bias", bias, (filters,)),
            ("mask", mask, (batch, offset.shape[1] // 2, *pixels)),
        ):
            if tensor is not None:
                ferrule.require(
                    tensor.shape == expected, f"{name} must be {expected}, but is {tensor.shape}"
                )
        return ferrule.TensorSpec((batch, filters, *offset.shape[2:]), x.dtype)

    def enqueue(
        self,
        x: T.Buffer,
        weight: T.Buffer,
        offset: T.Buffer,
        bias: RawTensor,
        mask: RawTensor,
        y: T.Buffer,
    ) -> None:
        if y.size == 0:
            return
        if 0 < ferrule.target().compute_capability < 80:  # An export for Turing still builds.
            assert y.size == 0, "deform_conv2d needs a GPU of sm_80 or later"
            return
        batch, channels, height, width = x.shape
        taps, pixels = weight.shape[2] * weight.shape[3], y.shape[2] * y.shape[3]
        largest = T.max(T.max(x.size + weight.size, offset.size), y.size)
        assert largest < 2**30, f"tensors have fewer than 2^30 elements, not {largest}"
        assert channels * taps < 2**22, "a pixel has fewer than 2^22 samples"
        assert T.max(height, width) < 2**28, "the height and the width are below 2^28"
        groups, offset_groups = channels // weight.shape[1], offset.shape[1] // (2 * taps)
        depth, group_filters = (
            T.ceildiv(weight.shape[1] * taps, _RUN) * _RUN,
            weight.shape[0] // groups,
        )
        is_split = T.meta_var(x.dtype == "float32" and ferrule.target().device == "cuda")
        parts, dtype = T.meta_var((_PARTS, "bfloat16") if is_split else (1, x.dtype))
        size = T.meta_var(parts * (4 if dtype == "float32" else 2))
        fitting = _COLUMN_BYTES // T.max(size * groups * depth * _PASS_MULTIPLE, 1)
        most = T.max(fitting, 1) * _PASS_MULTIPLE

        images = ferrule.workspace((batch, height * width, channels), x.dtype)
        filters = ferrule.workspace((parts, groups, group_filters, depth), dtype)
        one_pass = T.max(_COLUMN_BYTES // size, _PASS_MULTIPLE * groups * depth)
        memory = ferrule.workspace(
            (parts * T.min(batch * pixels * groups * depth, one_pass),), dtype
        )
        biases, scales = (each.raw.view(x.dtype) for each in (bias, mask))
        has_runs = weight.shape[1] % _RUN == 0 and channels // offset_groups % _RUN == 0
        for lanes in (_RUN, 1):
            if has_runs == (lanes > 1):
                _put_channels_last(x, weight, images, filters, lanes)
        for first in range(0, batch * pixels, most):
            count = T.min(batch * pixels - first, most)
            columns = T.decl_buffer((parts, groups, count, depth), dtype, data=memory.data)
            for lanes in (_RUN, 1):
                if has_runs == (lanes > 1):
                    self.sample(x, weight, images, offset, scales, columns, first, lanes)
            _multiply(columns, filters, biases, y.view(batch, groups, group_filters, pixels), first)

    def sample(
        self,
        x: T.Buffer,
        weight: T.Buffer,
        images: T.Buffer,
        offset: T.Buffer,
        scales: T.Buffer,
        columns: T.Buffer,
        first: Index,
        lanes: int,
    ) -> None:
        """Fills the columns, from pixel `first` on. A worker has `lanes` channels of a few taps."""
        _, channels, height, width = (T.uint32(n) for n in x.shape)
        _, group_channels, tap_rows, tap_columns = (T.uint32(n) for n in weight.shape)
        across, pixels = T.uint32(offset.shape[3]), T.uint32(offset.shape[2] * offset.shape[3])
        taps, runs, count = tap_rows * tap_columns, channels // lanes, T.uint32(columns.shape[2])
        offset_groups = T.uint32(offset.shape[1]) // (2 * taps)
        offset_channels, start = channels // offset_groups, T.uint32(first)
        enough = T.multiprocessors() * _GPU_WORKERS if ferrule.target().device == "cuda" else 1
        share = T.uint32(T.ceildiv(taps, T.ceildiv(enough, T.int64(count * runs))))
        shares = T.ceildiv(taps, share)
        stride_h, stride_w = T.int32(self.stride_h), T.int32(self.stride_w)
        dilation_h, dilation_w = T.int32(self.dilation_h), T.int32(self.dilation_w)
        pad_top, pad_left = T.int32(self.pad_top), T.int32(self.pad_left)
        source, moves = images.view(-1), offset.view(-1)
        has_mask = scales.size > 0
        narrow, wide = _vector(x.dtype, lanes), _vector("float32", lanes)

        for worker in T.parallel(count * runs * shares):
            _follow_previous_kernel()
            rest, run = divmod(T.uint32(worker), runs)
            turn, row = divmod(rest, count)
            image, pixel = divmod(start + row, pixels)
            line, column = divmod(pixel, across)
            channel, first_tap = run * lanes, turn * share
            group = channel // group_channels if columns.shape[1] > 1 else T.uint32(0)
            offset_group = channel // offset_channels if offset_groups > 1 else T.uint32(0)
            own_channel = channel - group * group_channels
            i, j = divmod(first_tap, tap_columns)
            for tap in T.serial(first_tap, T.min(first_tap + share, taps), unroll=False):
                plane = (image * offset_groups + offset_group) * taps + tap
                at = 2 * plane * pixels + pixel
                scale = T.float32(scales[plane * pixels + pixel]) if has_mask else 1.0
                top, down = _cell(line * stride_h + i * dilation_h - pad_top, moves[at])
                left, right = _cell(
                    column * stride_w + j * dilation_w - pad_left, moves[at + pixels]
                )
                corner = ((image * height + top) * width + left) * channels + channel
                corners, found = (
                    tuple(itertools.product((0, 1), repeat=2)),
                    T.alloc_local((4,), narrow),
                )
                for k, (dy, dx) in enumerate(corners):
                    found[k] = T.cast(0.0, narrow)
                    if (top + dy < height) & (left + dx < width):
                        found[k] = source.vload([corner + (dy * width + dx) * channels], narrow)
                total = T.cast(0.0, wide)
                for k, (dy, dx) in enumerate(corners):
                    amount = scale * (down if dy else 1 - down) * (right if dx else 1 - right)
                    total = T.fma(T.cast(found[k], wide), amount, total)
                _store_parts(
                    columns[:, group, row], tap * group_channels + own_channel, total, lanes
                )
                j += 1
                if j == tap_columns:
                    i, j = i + 1, T.uint32(0)
            if lanes == 1 and first_tap + own_channel == 0:
                _clear_padding(columns[:, group, row], taps * group_channels)

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        uneven = {"stride_h": 2, "dilation_w": 2, "pad_top": 1, "pad_left": 3, "pad_right": 1}
        for fields, x_shape, weight_shape, offset_groups, pixels in (
            (uneven, (2, 6, 4, 3), (4, 3, 2, 3), 3, (2, 3)),
            ({}, (1, 88, 3, 4), (5, 88, 3, 3), 1, (1, 2)),  # Runs of channels, and split-K.
        ):
            planes = offset_groups * weight_shape[2] * weight_shape[3]
            shapes = x_shape, weight_shape, (x_shape[0], 2 * planes, *pixels), weight_shape[:1]
            inputs = tuple(rng.standard_normal(shape, np.float32) for shape in shapes)
            mask = rng.random((x_shape[0], planes, *pixels), np.float32)
            yield fields, (*inputs, mask)

    def reference(
        self,
        x: np.ndarray,
        weight: np.ndarray,
        offset: np.ndarray,
        bias: np.ndarray | None = None,
        mask: np.ndarray | None = None,
    ) -> np.ndarray:
        (batch, channels, height, width), (filters, group_channels, *taps) = x.shape, weight.shape
        pixels, groups = offset.shape[2:], channels // group_channels
        offset_groups = offset.shape[1] // (2 * taps[0] * taps[1])
        moves = offset.astype(np.float64).reshape(batch, offset_groups, *taps, 2, *pixels)
        i, j, line, column = np.ix_(*map(range, (*taps, *pixels)))
        down = line * self.stride_h + i * self.dilation_h - self.pad_top + moves[..., 0, :, :]
        across = column * self.stride_w + j * self.dilation_w - self.pad_left + moves[..., 1, :, :]
        down, across = (
            np.fmin(np.fmax(p, -2), n) + 2 for p, n in ((down, height), (across, width))
        )
        framed = np.pad(x.astype(np.float64), ((0, 0), (0, 0), (2, 3), (2, 3)))
        framed = framed.reshape(batch, offset_groups, channels // offset_groups, *framed.shape[2:])
        image, offset_group = (
            k[..., None, None, None, None] for k in np.ix_(*map(range, down.shape[:2]))
        )
        samples = np.zeros((*down.shape, channels // offset_groups))
        for dy, dx in itertools.product((0, 1), repeat=2):
            top, left = down.astype(int) + dy, across.astype(int) + dx
            share = (1 - abs(top - down)) * (1 - abs(left - across))
            samples += framed[image, offset_group, :, top, left] * share[..., None]
        if mask is not None:
            samples *= mask.reshape(*down.shape, 1)
        depth = group_channels * taps[0] * taps[1]
        columns = np.moveaxis(samples, -1, 2).reshape(batch, groups, depth, pixels[0] * pixels[1])
        sums = weight.reshape(groups, filters // groups, depth) @ columns
        y: np.ndarray = sums.reshape(batch, filters, *pixels)
        return (y if bias is None else y + bias[:, None, None]).astype(x.dtype)


def _vector(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def _follow_previous_kernel() -> None:
    """A programmatic dependent launch hides most of the gap between these short kernels."""
    if ferrule.target().device == "cuda":
        T.ptx.griddepcontrol.wait()
        T.ptx.griddepcontrol.launch_dependents()


@T.inline
def _cell(position: T.Value, move: T.Value) -> tuple[T.Value, T.Value]:
    """The pixel before a moved position, as a uint32 that wraps, and how far on that lies."""
    distance = T.min(T.max(T.float32(move), -float(_FAR)), float(_FAR))  # NaN is outside too.
    return position + T.int32(T.floor(distance)), distance - T.floor(distance)


@T.inline
def _store_parts(parts: T.Buffer, k: Index, values: T.Value, lanes: int) -> None:
    """Writes float32 values into a row of the columns or filters, from position `k` on."""
    rest, stored = values, _vector(parts.dtype, lanes)
    for part in T.unroll(parts.shape[0] - 1):
        # Truncating cannot overflow, as rounding could.
        bits = T.reinterpret(_vector("uint32", lanes), rest) & 0xFFFF0000
        leading = T.reinterpret(rest.dtype, bits)
        parts.vstore([part, k], T.cast(leading, stored))
        rest -= leading
    parts.vstore([parts.shape[0] - 1, k], T.cast(rest, stored))


@T.inline
def _clear_padding(parts: T.Buffer, used: Index) -> None:
    for k in T.serial(used, parts.shape[1], unroll=False):
        _store_parts(parts, k, T.float32(0), 1)


@T.inline
def _put_channels_last(
    x: T.Buffer, weight: T.Buffer, images: T.Buffer, filters: T.Buffer, lanes: int
) -> None:
    """One launch does both tensors. A worker moves `lanes` channels of a pixel, or of a tap."""
    for_x = T.uint32(x.size // lanes)
    rows = filters.view(filters.shape[0], weight.shape[0], filters.shape[3])

    def gather(tensor: T.Buffer, worker: T.Value) -> tuple[T.Value, T.Value, T.Value]:
        """The index along the first axis, the position in the new row, and the values."""
        channels, places = T.uint32(tensor.shape[1]), T.uint32(tensor.shape[2] * tensor.shape[3])
        runs, place = divmod(worker, places)
        outer, channel = divmod(runs * lanes, channels)
        values = [tensor.view(-1)[(runs * lanes + i) * places + place] for i in range(lanes)]
        return outer, place * channels + channel, T.vector(*values) if lanes > 1 else values[0]

    for worker in T.parallel(for_x + T.uint32(weight.size // lanes)):
        _follow_previous_kernel()
        if worker < for_x:
            image, k, values = gather(x, T.uint32(worker))
            images.view(x.shape[0], x.shape[1] * x.shape[2] * x.shape[3]).vstore([image, k], values)
        else:
            row, k, values = gather(weight, T.uint32(worker) - for_x)
            _store_parts(rows[:, row], k, T.cast(values, _vector("float32", lanes)), lanes)
            if lanes == 1 and k == 0:
                _clear_padding(rows[:, row], T.prod(weight.shape[1:]))


def _scatter(planes: T.Buffer, places: tile.Tile, first_filter: T.Value, sums: tile.Tile) -> None:
    """Stores sums [pixels, filters] to planes [..., filters, pixels].

    `places` has each pixel's flat index in filter 0, or -1. With one index for a row, an element's
    address takes one multiplication.
    """
    shape, strides = (planes.size, planes.shape[-2]), (1, planes.shape[-1])
    rows = T.decl_buffer(shape, planes.dtype, data=planes.data, strides=strides)
    tile.store(rows, (places, first_filter), sums)


@ferrule.tune(
    ferrule.Config(
        PIXELS=128,
        FILTERS=128,
        when=lambda target: target.device == "cuda",
        prefer=lambda filters, y: filters.shape[2] > 64 and y.size * filters.shape[3] >= 2**29,
    ),
    ferrule.Config(PIXELS=64, FILTERS=64),
    ferrule.Config(PIXELS=128, FILTERS=64, when=lambda target: target.device == "cuda"),
)
@T.jit
def _multiply(
    columns: T.Buffer,
    filters: T.Buffer,
    bias: T.Buffer,
    y: T.Buffer,
    first: T.int64,
    PIXELS: T.constexpr,
    FILTERS: T.constexpr,
) -> None:
    """y [N, groups, filters, pixels] gets the product, from pixel `first` of the batch on."""
    _, groups, count, depth = (T.int32(n) for n in columns.shape)
    group_filters, pixels, start = T.int32(y.shape[2]), T.uint32(y.shape[3]), T.uint32(first)
    parts = T.meta_var(1 if columns.dtype == y.dtype else _PARTS)
    # Deep steps take fewer TMA instructions, but a few stages must fit in shared memory.
    is_roomy = T.meta_var(ferrule.target().arch == "sm_90a" and PIXELS + FILTERS < 256)
    step = T.meta_var(64 if parts == 1 or is_roomy else 32)
    steps, splits = T.ceildiv(depth, step), T.int32(1)
    is_gpu = T.meta_var(ferrule.target().device == "cuda")
    if is_gpu:
        tiles = groups * T.ceildiv(count, PIXELS) * T.ceildiv(group_filters, FILTERS)
        splits = T.max(T.min(T.min(T.multiprocessors(), _MOST_CTAS) // tiles, depth // 256), 1)
        spared = T.int64(depth - depth // splits) * (PIXELS + FILTERS) * 2 * parts
        splits = splits if spared >= _WORTH_SPLITTING else 1
    span = T.ceildiv(steps, splits) * step
    splits = T.ceildiv(depth, span)
    shape = (splits, groups, group_filters, count)
    room = T.min(T.max(T.prod(shape) * (splits > 1), 0), _MOST_CTAS * PIXELS * FILTERS)
    partial_sums = T.decl_buffer(shape, data=ferrule.workspace((room,), "float32").data)
    biases = T.decl_buffer((groups * (bias.size > 0), group_filters), bias.dtype, data=bias.data)

    extents, sizes = (splits, groups, count, group_filters), (1, 1, PIXELS, FILTERS)
    for split, group, m, n in tile.blocks(extents, sizes, warps=PIXELS // 16):
        # Tensor cores truncate their sums, so the small terms are kept apart from the large.
        sums, small = tile.zeros((PIXELS, FILTERS)), tile.zeros((PIXELS, FILTERS))
        sums += tile.load(biases, (group if split == 0 else -1, n), FILTERS)
        for k in range(split * span, T.min((split + 1) * span, depth), step):
            a = [tile.load(columns, (part, group, m, k), (PIXELS, step)) for part in range(parts)]
            b = [tile.load(filters, (part, group, n, k), (FILTERS, step)) for part in range(parts)]
            if parts > 1:
                for i, j in ((0, 2), (2, 0), (1, 1), (0, 1), (1, 0)):
                    small += a[i] @ b[j].T
            sums += a[0] @ b[0].T
        if parts > 1:
            sums = tile.where(abs(sums) < np.inf, sums + small, sums)  # Infinity has no parts.
        row = m + tile.arange(PIXELS)
        if is_gpu and splits > 1:
            places = (split * groups + group) * group_filters * count + row
            _scatter(partial_sums, tile.where(row < count, places, -1), n, sums)
        else:
            image, pixel = (start + row) // pixels, (start + row) % pixels
            places = ((image * groups + group) * group_filters * pixels + pixel).astype("int32")
            _scatter(y, tile.where(row < count, places, -1), n, sums)

    if is_gpu and splits > 1:
        size, results = (
            T.uint32(T.prod(shape[1:])),
            y.view(y.shape[0], groups * group_filters, y.shape[3]),
        )
        for i in T.parallel(size):
            _follow_previous_kernel()
            total = 0.0
            for split in T.serial(T.uint32(splits), unroll=4):
                total += partial_sums.view(splits, size)[split, i]
            channel, row = divmod(T.uint32(i), T.uint32(count))
            image, pixel = divmod(start + row, pixels)
            results[image, channel, pixel] = total


def deform_conv2d(
    x: TensorT,
    offset: DLPackTensor,
    weight: DLPackTensor,
    bias: DLPackTensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: DLPackTensor | None = None,
) -> TensorT:
    """As `torchvision.ops.deform_conv2d`, in float32, float16 or bfloat16.

    `stride`, `padding` and `dilation` are each a number, or one for the height and one for the
    width. The numbers of weight groups and of offset groups follow from the shapes.
    """
    result: TensorT = _call(stride, padding, dilation)(x, weight, offset, bias, mask)
    return result


def _pair(name: str, value: object) -> tuple[object, object]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ferrule.ArgumentError(f"{name} is one integer or two, not {value!r}")
    return value[0], value[1]


@reused("DeformConv2dPlugin")
def _call(
    creator: ferrule.Creator, stride: object, padding: object, dilation: object
) -> Callable[..., object]:
    fields = dict(zip(("stride_h", "stride_w"), _pair("stride", stride), strict=True))
    fields["dilation_h"], fields["dilation_w"] = _pair("dilation", dilation)
    fields["pad_top"], fields["pad_left"] = _pair("padding", padding)
    return direct(creator(**fields, pad_bottom=fields["pad_top"], pad_right=fields["pad_left"]))
