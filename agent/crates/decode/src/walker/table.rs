//! Tables that are looked up at random.

const PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// A smaller table is likely to get memory that the process has used before.
const LARGE: usize = 64 << 10;

/// `len` default items. A large table is put on huge pages, as misses in the TLB would otherwise
/// cost as much as those in the cache.
pub(super) fn table<T: Clone + Default>(len: usize) -> Vec<T> {
    let mut table = reserve(len);
    if len * size_of::<T>() >= LARGE {
        // One call costs far less than a fault for each page.
        advise(&table, PAGE, libc::MADV_POPULATE_WRITE);
    }
    table.resize(len, T::default());
    table
}

/// An empty vector with room for `len` items, likewise.
pub(super) fn reserve<T>(len: usize) -> Vec<T> {
    let table = Vec::with_capacity(len);
    advise(&table, HUGE_PAGE, libc::MADV_HUGEPAGE);
    table
}

/// Advises on the whole pages of the vector's room. The kernel is free to refuse.
fn advise<T>(table: &Vec<T>, page: usize, advice: libc::c_int) {
    let start = table.as_ptr().addr().next_multiple_of(page);
    let end = (table.as_ptr().addr() + table.capacity() * size_of::<T>()) / page * page;
    if start < end {
        #[expect(unsafe_code)]
        // SAFETY: the range lies within the vector's allocation, and neither advice changes contents.
        unsafe {
            libc::madvise(table.as_ptr().with_addr(start).cast_mut().cast(), end - start, advice)
        };
    }
}
