//! Tables that are looked up at random.

const HUGE_PAGE: usize = 2 << 20;

/// `len` default items. A large table is put on huge pages, as misses in the TLB would otherwise
/// cost as much as those in the cache.
pub(super) fn table<T: Clone + Default>(len: usize) -> Vec<T> {
    let mut table = reserve(len);
    table.resize(len, T::default());
    table
}

/// An empty vector with room for `len` items, likewise.
pub(super) fn reserve<T>(len: usize) -> Vec<T> {
    let table = Vec::<T>::with_capacity(len);
    let start = table.as_ptr().addr().next_multiple_of(HUGE_PAGE);
    let end = (table.as_ptr().addr() + len * size_of::<T>()) / HUGE_PAGE * HUGE_PAGE;
    if start < end {
        #[expect(unsafe_code)]
        // SAFETY: the range lies within the vector's allocation, and this advice changes no contents.
        unsafe {
            libc::madvise(
                table.as_ptr().with_addr(start).cast_mut().cast(),
                end - start,
                libc::MADV_HUGEPAGE,
            )
        };
    }
    table
}
