/* What the x86 variants share. */

INLINE float sum_of_eight(__m256 a) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

INLINE float largest_of_eight(__m256 a) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

/* The codes of one row's inputs from 4 * group on. */
INLINE int32_t four_codes(const block_pair *pair, int side, int group) {
    int32_t codes;
    memcpy(&codes, &pair->codes[group / 2][side][group % 2 * 4], sizeof codes);
    return codes;
}
