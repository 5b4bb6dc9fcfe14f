"""The type that each op runs in under autocast. Any other op runs in the types that it is given.

These are PyTorch 2.14's lists for CUDA, and from its lists for the CPU the ops that may fail in half types.
"""

from enum import Enum, auto


class Rule(Enum):
    # The block's dtype.
    HALF = auto()
    FLOAT32 = auto()
    # The block's dtype if all arguments have it, and else float32.
    WIDEST = auto()
    # In float32, with the result in the first argument's type.
    FLOAT32_INSIDE = auto()


_HALF = """
    _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding
    conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input prelu
    addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul mm mv
    _addmm_activation _thnn_fused_gru_cell _thnn_fused_lstm_cell gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
# Where one of these is given a `dtype`, nothing is cast.
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh softplus tan
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
    group_norm layer_norm native_layer_norm rms_norm softmax.int log_softmax.int logsumexp
    cumprod cumsum prod prod.dim_int sum sum.dim_IntList
    cdist cosine_similarity dist pdist renorm frobenius_norm.dim nuclear_norm nuclear_norm.dim
    linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm norm.Scalar norm.ScalarOpt_dim
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss ctc_loss.IntList
    ctc_loss.Tensor hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss nll_loss nll_loss2d poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa

    nanquantile nanquantile.scalar quantile quantile.scalar polar view_as_complex fake_quantize_per_tensor_affine
    fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2 fft_irfftn fft_rfft
    fft_rfft2 fft_rfftn stft stft.center
    _lu_with_info cholesky cholesky_inverse cholesky_solve geqrf inverse lu_solve orgqr ormqr pinverse qr svd
    triangular_solve linalg_cholesky linalg_cholesky_ex linalg_cond linalg_cond.p_str linalg_eig linalg_eigh
    linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq linalg_matrix_rank
    linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor linalg_matrix_rank.tol_tensor
    linalg_matrix_sqrth linalg_qr linalg_solve linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_copy index_put scatter_add tensordot vdot"

RULES = {
    op: rule
    for rule, ops in {Rule.HALF: _HALF, Rule.FLOAT32: _FLOAT32, Rule.WIDEST: _WIDEST}.items()
    for op in ops.split()
}
# torchvision has this rule for these on a GPU, and for some of them on a CPU.
VISION = {
    f"torchvision::{op}": Rule.FLOAT32_INSIDE
    for op in ("deform_conv2d", "ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool")
}
