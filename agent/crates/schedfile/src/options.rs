//! What a caller asks of a recording.

/// What is decoded beyond switches, wakeups, migrations, forks, names and losses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options<'a> {
    /// Every `Runtime` event. Otherwise they come only until their CPU's first switch, which is
    /// enough to tell a busy CPU from an idle one.
    pub runtimes: bool,
    /// Call chains, to this many frames.
    pub stack_depth: Option<usize>,
    /// Where the files are that copied stacks are unwound with.
    pub symfs: Option<&'a std::path::Path>,
}
