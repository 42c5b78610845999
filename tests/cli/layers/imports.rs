//! Finds which modules of a crate name which others, from the tokens of its source.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::Peekable;

use proc_macro2::token_stream::IntoIter;
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// From the crate's root, which is empty.
pub type ModulePath = Vec<String>;
/// Each module, with those that it names.
pub type Graph = BTreeMap<String, BTreeSet<String>>;

const ITEM_KEYWORDS: [&str; 7] = ["const", "enum", "fn", "static", "struct", "trait", "type"];

#[derive(Default)]
pub struct Imports {
    /// A module, and a path in it.
    paths: Vec<(ModulePath, ModulePath)>,
    /// What each name that the root imports stands for.
    root_names: BTreeMap<String, ModulePath>,
    /// The modules of which the root imports everything.
    root_globs: BTreeSet<ModulePath>,
    /// A module, and an item that it defines.
    items: BTreeSet<(ModulePath, String)>,
}

impl Imports {
    /// Unit tests are left out.
    pub fn add_file(&mut self, module: &[String], source: &str) {
        self.add_tokens(module, source.parse().expect("the source is not Rust"));
    }

    fn add_tokens(&mut self, module: &[String], tokens: TokenStream) {
        if module.last().is_some_and(|name| name == "tests") {
            return;
        }
        let mut tokens = tokens.into_iter().peekable();
        while let Some(token) = tokens.peek().cloned() {
            let word =
                if let TokenTree::Ident(word) = &token { word.to_string() } else { "".into() };
            if word == "crate" || word == "super" {
                for (path, _) in parse_tree(&mut tokens, Vec::new()) {
                    self.paths.push((module.into(), absolute(module, &path)));
                }
                continue;
            }
            tokens.next();
            match (token, word.as_str()) {
                (TokenTree::Group(group), _) => self.add_tokens(module, group.stream()),
                (_, "use") if module.is_empty() => self.add_root_use(&mut tokens),
                (_, "mod") => {
                    if let (Some(name), Some(TokenTree::Group(body))) =
                        (tokens.next(), tokens.next())
                    {
                        self.add_tokens(&[module, &[name.to_string()]].concat(), body.stream());
                    }
                }
                (_, word) if ITEM_KEYWORDS.contains(&word) => {
                    if let Some(name) = tokens.peek() {
                        self.items.insert((module.into(), name.to_string()));
                    }
                }
                _ => {}
            }
        }
    }

    fn add_root_use(&mut self, tokens: &mut Peekable<IntoIter>) {
        for (path, name) in parse_tree(tokens, Vec::new()) {
            if name == "*" {
                self.root_globs.insert(absolute(&[], &path));
            } else {
                self.root_names.insert(name, absolute(&[], &path));
            }
        }
    }

    /// Follows what the root re-exports to the module that it comes from.
    fn resolve<'a>(&'a self, path: &'a [String]) -> &'a [String] {
        let Some(name) = path.first() else { return path };
        let defines_it =
            |module: &&ModulePath| self.items.contains(&(module.to_vec(), name.clone()));
        let source = self.root_names.get(name).or_else(|| self.root_globs.iter().find(defines_it));
        source.map_or(path, Vec::as_slice)
    }

    /// The graph of the modules directly below `parent`.
    pub fn graph(&self, parent: &[String]) -> Graph {
        let child = |path: &[String]| path.strip_prefix(parent)?.first().cloned();
        let mut graph = Graph::new();
        for (module, path) in &self.paths {
            if let (Some(from), Some(to)) = (child(module), child(self.resolve(path)))
                && from != to
            {
                graph.entry(from).or_default().insert(to);
            }
        }
        graph
    }
}

/// The paths in a tree such as `a::{b, c::D as E}`, each with the name that it gets.
fn parse_tree(tokens: &mut Peekable<IntoIter>, mut path: ModulePath) -> Vec<(ModulePath, String)> {
    let is = |token: &TokenTree, text: &str| token.to_string() == text;
    loop {
        match tokens.next() {
            Some(TokenTree::Ident(name)) if name == "self" => {}
            Some(TokenTree::Ident(name)) => path.push(name.to_string()),
            Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
                let (mut inner, mut paths) = (group.stream().into_iter().peekable(), Vec::new());
                while inner.peek().is_some() {
                    paths.extend(parse_tree(&mut inner, path.clone()));
                    inner.next_if(|token| is(token, ","));
                }
                return paths;
            }
            Some(token) if is(&token, "*") => return vec![(path, "*".into())],
            _ => break,
        }
        if !(0..2).all(|_| tokens.next_if(|token| is(token, ":")).is_some()) {
            break;
        }
    }
    let alias = tokens.next_if(|token| is(token, "as")).and_then(|_| tokens.next());
    let name = alias.map(|alias| alias.to_string()).or(path.last().cloned()).unwrap_or_default();
    vec![(path, name)]
}

fn absolute(module: &[String], path: &[String]) -> ModulePath {
    let mut whole = module.to_vec();
    for part in path {
        match part.as_str() {
            "crate" => whole.clear(),
            "super" => drop(whole.pop()),
            _ => whole.push(part.clone()),
        }
    }
    whole
}
