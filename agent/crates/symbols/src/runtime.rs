//! Runtimes that generate code: which one a process is, and what its threads are for.

use std::collections::BTreeMap;

use crate::frame::Frame;
use crate::mapping::Mapping;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Java,
    Node,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Application,
    Collector,
    Compiler,
    /// The runtime's other threads.
    Service,
}

/// How HotSpot's threads' names start, within the 15 bytes that the kernel keeps.
const JAVA_THREADS: [(Role, &[&str]); 3] = [
    (
        Role::Collector,
        &[
            "GC Thread",
            "G1 ",
            "ParGC Thread",
            "Gang worker",
            "GC task thread",
            "CMS ",
            "ZWorker",
            "ZDriver",
            "ZDirector",
            "XWorker",
            "XDriver",
            "Shenandoah",
        ],
    ),
    (Role::Compiler, &["C1 Compiler", "C2 Compiler", "JVMCI", "Sweeper thread"]),
    (
        Role::Service,
        &[
            "VM Thread",
            "VM Periodic",
            "Service Thread",
            "Monitor Deflati",
            "Signal Dispatch",
            "Attach Listener",
        ],
    ),
];

/// For a thread that has ended, whose name is no longer known.
const JAVA_FUNCTIONS: [(Role, &[&str]); 4] = [
    (Role::Collector, &["GangWorker::", "WorkerThread::", "ConcurrentGCThread::"]),
    (Role::Compiler, &["CompileBroker::compiler_thread_loop"]),
    (Role::Service, &["VMThread::", "WatcherThread::"]),
    (Role::Application, &["[Java code]"]),
];

/// Node's threads share a name and a pool, so only their functions tell. These follow `v8::internal::`.
const V8_FUNCTIONS: [(Role, &[&str]); 2] = [
    (
        Role::Collector,
        &[
            "Heap::CollectGarbage",
            "Scavenger",
            "MarkCompact",
            "MinorMark",
            "ConcurrentMarking",
            "IncrementalMarking",
            "Sweeper",
            "Evacuator",
            "PageEvacuationJob",
            "PointersUpdatingJob",
        ],
    ),
    (
        Role::Compiler,
        &["compiler::", "maglev::", "baseline::", "Compiler::", "OptimizingCompileDispatcher"],
    ),
];

fn role_by_prefix(table: &[(Role, &[&str])], name: &str) -> Option<Role> {
    let has_prefix = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    table.iter().find(|(_, prefixes)| has_prefix(prefixes)).map(|&(role, _)| role)
}

impl Role {
    const ALL: [Self; 4] = [Self::Application, Self::Collector, Self::Compiler, Self::Service];

    fn name(self) -> &'static str {
        match self {
            Self::Application => "application",
            Self::Collector => "garbage collector",
            Self::Compiler => "compiler",
            Self::Service => "service",
        }
    }
}

impl Runtime {
    pub fn of(mappings: &[Mapping]) -> Option<Self> {
        mappings.iter().find_map(Self::in_file)
    }

    pub(crate) fn in_file(mapping: &Mapping) -> Option<Self> {
        match mapping.file_name() {
            b"libjvm.so" => Some(Self::Java),
            b"node" | b"nodejs" => Some(Self::Node),
            name if name.starts_with(b"libnode.so") => Some(Self::Node),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Java => "Java",
            Self::Node => "Node.js",
        }
    }

    /// Stands for generated code that no map names.
    pub fn code_label(self) -> &'static str {
        match self {
            Self::Java => "[Java code]",
            Self::Node => "[JavaScript code]",
        }
    }

    /// Says what a thread is for, from its name and one of its stacks.
    pub fn thread_label(self, comm: Option<&str>, frames: &[Frame]) -> Option<String> {
        let mut functions = frames.iter().rev().filter_map(|frame| frame.name.as_deref());
        let role = match (self, comm) {
            (Self::Java, Some(comm)) => role_by_prefix(&JAVA_THREADS, comm),
            (Self::Java, None) => {
                Some(functions.find_map(|it| role_by_prefix(&JAVA_FUNCTIONS, it))?)
            }
            (Self::Node, _) => functions.find_map(|name| {
                role_by_prefix(&V8_FUNCTIONS, name.strip_prefix("v8::internal::")?)
            }),
        };
        Some(self.label_of(role.unwrap_or(Role::Application)))
    }

    fn label_of(self, role: Role) -> String {
        format!("[{} {} thread]", self.name(), role.name())
    }

    fn cure(self) -> &'static str {
        match self {
            Self::Java => {
                "To name its methods, start it with -XX:+PreserveFramePointer, and once it is warm \
                 run `jcmd PID Compiler.perfmap` (JDK 17 or later)."
            }
            Self::Node => {
                "To name its functions, start it with --perf-basic-prof \
                 --interpreted-frames-native-stack."
            }
        }
    }

    /// For each runtime that wrote no map, which threads ran, and how to get names. Each stack is
    /// innermost first, and comes with its weight.
    pub fn notes<S: AsRef<str>>(stacks: &[(&[S], f64)]) -> Vec<String> {
        let note = |runtime: Self| {
            let (labels, mut weights) = (Role::ALL.map(|it| runtime.label_of(it)), BTreeMap::new());
            for (stack, weight) in stacks {
                let outermost = stack.last().map(S::as_ref);
                if let Some(at) = labels.iter().position(|label| Some(&**label) == outermost) {
                    *weights.entry(Role::ALL[at]).or_insert(0.0) += weight;
                }
            }
            let total = Some(weights.values().sum::<f64>()).filter(|total| *total > 0.0)?;
            let mut weights = Vec::from_iter(weights);
            weights.sort_by(|one, other| other.1.total_cmp(&one.1));
            let shares = weights.iter().map(|(role, weight)| (role.name(), 100.0 * weight / total));
            let shares = shares.filter(|&(_, share)| share >= 0.5);
            let shares = Vec::from_iter(shares.map(|(role, share)| format!("{role} {share:.0}%")));
            Some(format!("{} threads: {}. {}", runtime.name(), shares.join(", "), runtime.cure()))
        };
        [Self::Java, Self::Node].into_iter().filter_map(note).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_are_told_apart_by_name_in_java_and_by_function_in_node() {
        let java = |comm| Runtime::Java.thread_label(Some(comm), &[]).unwrap();
        let stacks = ["GC Thread#3", "C2 CompilerThre", "G1 Conc#0", "main"].map(|it| [java(it)]);
        let notes = Runtime::notes(&stacks.each_ref().map(|stack| (&stack[..], 1.0)));
        let shares = "Java threads: garbage collector 50%, application 25%, compiler 25%. To name";
        assert!(matches!(&notes[..], [note] if note.starts_with(shares)), "{notes:?}");

        let name = Some("v8::internal::ScavengerCollector::JobTask::Run".into());
        let label = Runtime::Node.thread_label(None, &[Frame { name, ..Frame::default() }]);
        assert_eq!(label.unwrap(), "[Node.js garbage collector thread]");
    }
}
