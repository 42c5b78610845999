//! Dependencies point one way: see "Layout" in docs/architecture.md.

mod imports;

use std::fs;
use std::path::{Path, PathBuf};

use imports::{Graph, Imports};
use runlag_testkit::paths;

/// From the top down.
const BINARY_LAYERS: [&str; 5] = ["cli", "daemon", "services", "formats", "support"];
/// From the top down. Every other crate lies below these.
const CRATE_LAYERS: [&str; 3] = ["api", "incident", "host"];

fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.file_stem().unwrap().to_str().unwrap().into(), path)).collect()
}

fn add_folder(imports: &mut Imports, folder: &Path, parent: &[String]) {
    for (name, path) in entries(folder) {
        let mut module = parent.to_vec();
        if !["lib", "main", "mod"].contains(&name.as_str()) {
            module.push(name);
        }
        if path.is_dir() {
            add_folder(imports, &path, &module);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            imports.add_file(&module, &fs::read_to_string(path).unwrap());
        }
    }
}

fn imports_of(package: &Path) -> Imports {
    let mut imports = Imports::default();
    add_folder(&mut imports, &package.join("src"), &[]);
    imports
}

/// Such as "a -> b -> a".
fn find_cycle(graph: &Graph) -> Option<String> {
    fn search<'a>(graph: &'a Graph, node: &'a str, path: &[&'a str]) -> Option<String> {
        let longer = [path, &[node]].concat();
        if let Some(start) = path.iter().position(|earlier| *earlier == node) {
            return Some(longer[start..].join(" -> "));
        }
        graph.get(node)?.iter().find_map(|next| search(graph, next, &longer))
    }
    graph.keys().find_map(|node| search(graph, node, &[]))
}

/// What `layers` does not list lies below all that it does.
fn upward_edges(graph: &Graph, layers: &[&str]) -> Vec<String> {
    let depth = |name: &str| layers.iter().position(|it| *it == name).unwrap_or(layers.len());
    let edges = graph.iter().flat_map(|(from, used)| used.iter().map(move |to| (from, to)));
    let upward = edges.filter(|(from, to)| depth(to) < depth(from));
    upward.map(|(from, to)| format!("{from} -> {to}")).collect()
}

#[test]
fn no_crate_has_a_cycle_among_its_top_level_modules() {
    let root = paths::workspace();
    let libraries = entries(&root.join("agent/crates")).into_iter().map(|(_, path)| path);
    let packages = libraries.chain([root.join("agent"), root.join("ebpf/layout")]);
    let cycles = Vec::from_iter(
        packages
            .filter_map(|package| Some((find_cycle(&imports_of(&package).graph(&[]))?, package))),
    );
    assert!(cycles.is_empty(), "move what these modules share below them: {cycles:#?}");
}

#[test]
fn the_binary_points_down_and_has_no_cycle_among_its_services_or_commands() {
    let imports = imports_of(&paths::workspace().join("agent"));
    assert_eq!(upward_edges(&imports.graph(&[]), &BINARY_LAYERS), [""; 0]);
    for parent in ["services", "cli"] {
        let graph = imports.graph(&[parent.into()]);
        assert!(!graph.is_empty(), "no imports were found in {parent}");
        assert_eq!(find_cycle(&graph), None, "in {parent}");
    }
}

#[test]
fn the_crates_point_down_and_the_api_has_no_command_line() {
    let mut graph = Graph::new();
    for (name, folder) in entries(&paths::workspace().join("agent/crates")) {
        let manifest: toml::Table =
            toml::from_str(&fs::read_to_string(folder.join("Cargo.toml")).unwrap()).unwrap();
        let used = manifest.get("dependencies").and_then(toml::Value::as_table);
        let used = used.into_iter().flat_map(|table| table.keys());
        graph.insert(name, used.map(|name| name.trim_start_matches("runlag-").into()).collect());
    }
    assert_eq!(upward_edges(&graph, &CRATE_LAYERS), [""; 0]);
    assert!(graph["api"].contains("incident") && !graph["api"].contains("clap"));
}

/// Takes each file's module, such as "a/b", and its source.
fn staged(files: &[(&str, &str)]) -> Imports {
    let mut imports = Imports::default();
    for (module, source) in files {
        imports.add_file(&Vec::from_iter(module.split_terminator('/').map(String::from)), source);
    }
    imports
}

#[test]
fn a_staged_cycle_is_found_however_it_is_written() {
    let cycle = |root, b| {
        let a = "use crate::b::B; pub struct A;";
        find_cycle(&staged(&[("", root), ("a", a), ("b", b)]).graph(&[]))
    };
    for (root, b) in [
        ("", "use crate::a::A;"),
        ("", "use super::{c::C, a::{self, A}};"),
        ("", "fn f() { println!(\"{:?}\", crate::a::A); }"),
        ("", "mod inner { use super::super::a; }"),
        ("pub use a::A;", "use crate::A;"),
        ("pub use self::a::{A as Renamed};", "use crate::{Other, Renamed};"),
        ("pub use a::*;", "use crate::A;"),
    ] {
        assert_eq!(cycle(root, b).as_deref(), Some("a -> b -> a"), "{root} {b}");
    }
    for b in ["/// See [`crate::a`].\npub(crate) struct B;", "mod tests { use crate::a::A; }"] {
        assert_eq!(cycle("", b), None, "{b}");
    }
}

#[test]
fn a_staged_cycle_of_services_and_an_upward_import_are_found() {
    let imports = staged(&[
        ("services/metrics/own", "use crate::services::pods::Pods; use crate::daemon::Agent;"),
        ("services/pods", "use super::metrics;"),
    ]);
    let cycle = find_cycle(&imports.graph(&["services".into()]));
    assert_eq!(cycle.as_deref(), Some("metrics -> pods -> metrics"));
    assert_eq!(upward_edges(&imports.graph(&[]), &BINARY_LAYERS), ["services -> daemon"]);
}
