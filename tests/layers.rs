//! Imports in the library point one way, file by file, as `docs/architecture.md` says.
//!
//! A file imports another when it names an item that the other defines, however many re-exports
//! lie between them. Declaring a module or re-exporting an item imports nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::path::Path;
use std::{fs, mem};

use proc_macro2::{TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, Meta, Token, Type, UseTree, Visibility};

/// A folder may import only those after it.
const LAYERS: &[&str] = &[
    "fault",
    "custom_link",
    "rpc",
    "mux",
    "sim",
    "connect",
    "worker",
    "settings",
    "stats",
    "protocol",
    "link",
    "congestion",
    "counter",
    "quantity",
    "buffer",
    "text",
    "units",
    "error",
];

type Segments = Vec<String>;
/// For each file, the files that it imports and the names that it takes from each.
type Imports<'a> = BTreeMap<&'a str, BTreeMap<&'a str, BTreeSet<&'a str>>>;

/// What a name in a module stands for.
enum Binding {
    Item,
    Module(usize),
    Alias(Segments),
}

/// Where a path leads: to a module, or to an item that a module defines.
#[derive(Clone, Copy)]
enum Target<'a> {
    Module(usize),
    Item(usize, &'a str),
}

#[derive(Default)]
struct Module {
    file: String,
    /// Where the files of its children are: empty, or ending in a slash.
    folder: String,
    parent: usize,
    names: HashMap<String, Vec<Binding>>,
    globs: Vec<Segments>,
    /// The paths that its code and its private `use` lines name.
    mentions: BTreeSet<Segments>,
    /// The types for which it has an inherent `impl`.
    implemented: Vec<Segments>,
}

/// Parses a crate into modules, of which the first is the root.
struct Parser<'a> {
    read: &'a dyn Fn(&str) -> Option<String>,
    modules: Vec<Module>,
    current: usize,
}

impl Parser<'_> {
    fn module(&mut self) -> &mut Module {
        &mut self.modules[self.current]
    }

    fn bind(&mut self, name: &syn::Ident, binding: Binding) {
        self.module().names.entry(name.to_string()).or_default().push(binding);
    }

    fn parse_file(&mut self, candidates: &[String]) {
        let found = candidates.iter().find_map(|file| Some((file, (self.read)(file)?)));
        let (file, text) = found.unwrap_or_else(|| panic!("none of {candidates:?} exists"));
        self.module().file = file.clone();
        self.visit_file(&syn::parse_file(&text).unwrap_or_else(|error| panic!("{file}: {error}")));
    }

    fn add_use(&mut self, tree: &UseTree, mut path: Segments, is_export: bool) {
        let (last, name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(&step.tree, path, is_export);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|t| self.add_use(t, path.clone(), is_export));
            }
            UseTree::Glob(_) => return self.module().globs.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        path.extend((last != "self").then(|| last.to_string()));
        let name = name.unwrap_or_else(|| path[path.len() - 1].clone());
        self.module().mentions.extend((!is_export).then(|| path.clone()));
        self.module().names.entry(name).or_default().push(Binding::Alias(path));
    }
}

impl<'ast> Visit<'ast> for Parser<'_> {
    fn visit_item(&mut self, item: &'ast Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Union(item) => (&item.attrs, Some(&item.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Mod(item) => (&item.attrs, None),
            Item::Use(item) => (&item.attrs, None),
            _ => return visit::visit_item(self, item),
        };
        if !is_test_only(attributes) {
            name.into_iter().for_each(|name| self.bind(name, Binding::Item));
            visit::visit_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, item: &'ast syn::ItemMod) {
        let child = self.modules.len();
        self.bind(&item.ident, Binding::Module(child));
        let stem = format!("{}{}", self.module().folder, item.ident);
        let (file, folder) = (self.module().file.clone(), format!("{stem}/"));
        let parent = mem::replace(&mut self.current, child);
        self.modules.push(Module { file, folder, parent, ..Module::default() });
        match &item.content {
            Some((_, items)) => items.iter().for_each(|item| self.visit_item(item)),
            None => self.parse_file(&[format!("{stem}.rs"), format!("{stem}/mod.rs")]),
        }
        self.current = parent;
    }

    fn visit_item_use(&mut self, item: &'ast syn::ItemUse) {
        self.add_use(&item.tree, Vec::new(), !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_item_impl(&mut self, item: &'ast syn::ItemImpl) {
        if let (None, Type::Path(own)) = (&item.trait_, &*item.self_ty) {
            self.module().implemented.push(segments(&own.path));
        }
        visit::visit_item_impl(self, item);
    }

    fn visit_impl_item(&mut self, item: &'ast ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_test_only(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_field(&mut self, field: &'ast syn::Field) {
        if !is_test_only(&field.attrs) {
            visit::visit_field(self, field);
        }
    }

    fn visit_attribute(&mut self, _: &'ast Attribute) {}

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.module().mentions.extend(path.leading_colon.is_none().then(|| segments(path)));
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &'ast syn::Macro) {
        self.visit_path(&call.path);
        add_paths(call.tokens.clone(), &mut self.module().mentions);
    }
}

fn segments(path: &syn::Path) -> Segments {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

/// Finds the paths in a macro's body, which has no syntax tree.
fn add_paths(tokens: TokenStream, paths: &mut BTreeSet<Segments>) {
    let mut text = String::new();
    for token in tokens {
        match token {
            TokenTree::Group(group) => {
                add_paths(group.stream(), paths);
                text.push(' ');
            }
            TokenTree::Ident(name) if text.ends_with("::") || text.ends_with('.') => {
                text += &name.to_string();
            }
            TokenTree::Punct(mark) if ":.".contains(mark.as_char()) => text.push(mark.as_char()),
            other => text += &format!(" {other}"),
        }
    }
    let words = text.split(' ').filter_map(|word| word.split('.').next());
    paths.extend(words.map(|word| word.split("::").map(String::from).collect()));
}

/// Whether the code is built only for tests, fuzzing or benchmarks, which reach across the layers.
fn is_test_only(attributes: &[Attribute]) -> bool {
    fn needs_tests(condition: &Meta) -> bool {
        match condition {
            Meta::Path(flag) => flag.is_ident("test") || flag.is_ident("fuzzing"),
            Meta::NameValue(feature) => matches!(
                &feature.value,
                syn::Expr::Lit(syn::ExprLit { lit: syn::Lit::Str(name), .. })
                    if name.value() == "_benchmarks"
            ),
            Meta::List(list) => {
                let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
                match segments(&list.path)[0].as_str() {
                    "any" => parts.unwrap().iter().all(needs_tests),
                    "cfg" | "all" => parts.unwrap().iter().any(needs_tests),
                    _ => false,
                }
            }
        }
    }
    attributes.iter().any(|each| each.path().is_ident("cfg") && needs_tests(&each.meta))
}

struct Library(Vec<Module>);

impl Library {
    /// Real chains of re-exports are shorter, and this ends those that globs close into a loop.
    const MAX_HOPS: u32 = 8;

    fn parse(read: &dyn Fn(&str) -> Option<String>) -> Self {
        let mut parser = Parser { read, modules: vec![Module::default()], current: 0 };
        parser.parse_file(&["lib.rs".into()]);
        Self(parser.modules)
    }

    /// Follows `path` from a module. A path has no target if it leaves the crate, and several if
    /// features or namespaces give a name several meanings.
    fn resolve<'a>(&'a self, from: usize, path: &'a [String], hops: u32) -> Vec<Target<'a>> {
        let mut targets = vec![Target::Module(from)];
        for (index, name) in path.iter().enumerate() {
            let has_module = targets.iter().any(|target| matches!(target, Target::Module(_)));
            let step = |target| match (target, name.as_str()) {
                (Target::Item(..), _) if has_module => Vec::new(),
                (Target::Item(..), _) | (_, "self") => vec![target],
                (_, "crate") => vec![Target::Module(0)],
                (Target::Module(at), "super") => vec![Target::Module(self.0[at].parent)],
                (Target::Module(at), _) => match self.look_up(at, name, hops) {
                    // The compiler found the name in this module, so a macro there defines it.
                    found if found.is_empty() && index > 0 && self.is_unbound(at, name) => {
                        vec![Target::Item(at, name)]
                    }
                    found => found,
                },
            };
            targets = targets.into_iter().flat_map(step).collect();
        }
        targets
    }

    fn is_unbound(&self, at: usize, name: &str) -> bool {
        !self.0[at].names.contains_key(name)
    }

    fn look_up<'a>(&'a self, at: usize, name: &'a str, hops: u32) -> Vec<Target<'a>> {
        let Some(hops) = hops.checked_sub(1) else { return Vec::new() };
        let module = &self.0[at];
        let follow = |binding: &'a Binding| match binding {
            Binding::Item => vec![Target::Item(at, name)],
            Binding::Module(child) => vec![Target::Module(*child)],
            Binding::Alias(path) => self.resolve(at, path, hops),
        };
        if let Some(bindings) = module.names.get(name) {
            return bindings.iter().flat_map(follow).collect();
        }
        let globs = module.globs.iter().filter(|glob| glob[0] != name);
        let search = |source| match source {
            Target::Module(source) => self.look_up(source, name, hops),
            Target::Item(..) => Vec::new(),
        };
        globs.flat_map(|glob| self.resolve(at, glob, hops)).flat_map(search).collect()
    }

    /// Lists the items of other files among some paths of each module: user, definer and name.
    fn foreign<'a, Paths: IntoIterator<Item = &'a Segments>>(
        &'a self,
        paths: impl Fn(&'a Module) -> Paths,
    ) -> BTreeSet<(&'a str, &'a str, &'a str)> {
        let mut found = BTreeSet::new();
        for (at, module) in self.0.iter().enumerate() {
            let resolve = |path: &'a Segments| self.resolve(at, path, Self::MAX_HOPS);
            for target in paths(module).into_iter().flat_map(resolve) {
                if let Target::Item(home, name) = target
                    && self.0[home].file != module.file
                {
                    found.insert((&*module.file, &*self.0[home].file, name));
                }
            }
        }
        found
    }

    fn imports(&self) -> Imports<'_> {
        let mut imports = Imports::new();
        for (user, home, name) in self.foreign(|module| &module.mentions) {
            imports.entry(user).or_default().entry(home).or_default().insert(name);
        }
        imports
    }

    fn violations(&self, layers: &[&str]) -> Vec<String> {
        let imports = self.imports();
        let describe = |user: &str, home: &str| {
            let names = Vec::from_iter(imports[user][home].iter().copied()).join(", ");
            format!("{user} uses {home} ({names})")
        };
        let layer = |file: &str| {
            let folder = file.split(['/', '.']).next().unwrap();
            let position = layers.iter().position(|layer| *layer == folder);
            position.unwrap_or_else(|| panic!("`{folder}` has no place among the layers"))
        };
        let mut found = Vec::new();
        let cycles = imports.keys().filter_map(|file| shortest_cycle(&imports, file));
        for cycle in BTreeSet::from_iter(cycles) {
            let pairs = cycle.iter().zip(cycle.iter().cycle().skip(1));
            let steps = Vec::from_iter(pairs.map(|(user, home)| describe(user, home)));
            found.push(format!("cycle: {}", steps.join("\n       ")));
        }
        for (user, homes) in &imports {
            let above = homes.keys().filter(|home| layer(home) < layer(user));
            found.extend(above.map(|home| format!("upward: {}", describe(user, home))));
        }
        for (user, home, name) in self.foreign(|module| &module.implemented) {
            found.push(format!("spread: {user} implements {name} of {home}"));
        }
        found
    }
}

/// Returns the files of the shortest cycle through `start`, beginning with the first by name.
fn shortest_cycle<'a>(imports: &Imports<'a>, start: &'a str) -> Option<Vec<&'a str>> {
    let (mut trails, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(mut trail) = trails.pop_front() {
        for &next in imports.get(trail[trail.len() - 1]).into_iter().flat_map(BTreeMap::keys) {
            if next == start {
                let first = (0..trail.len()).min_by_key(|&index| trail[index])?;
                trail.rotate_left(first);
                return Some(trail);
            } else if seen.insert(next) {
                trails.push_back([&trail[..], &[next]].concat());
            }
        }
    }
    None
}

#[test]
fn files_import_one_way_and_keep_their_types_whole() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../src");
    let library = Library::parse(&|file| fs::read_to_string(source.join(file)).ok());
    let checked: usize = library.imports().values().map(BTreeMap::len).sum();
    assert!(checked > 500, "only {checked} imports were found");
    let violations = library.violations(LAYERS);
    assert!(violations.is_empty(), "\n{}\n", violations.join("\n"));
}

#[test]
fn a_made_up_tree_has_each_violation_reported_and_nothing_else() {
    let files = HashMap::from([
        ("lib.rs", "mod high; mod low; pub use high::Top; #[cfg(test)] mod tests;"),
        ("high.rs", "use crate::low::*; pub struct Top(Renamed);"),
        ("low/mod.rs", "mod a; mod b; mod c; mod d; pub use self::a::A as Renamed;"),
        ("low/a.rs", "use super::b::{self}; pub struct A; fn f() { assert!(b::g().is_ok()); }"),
        ("low/b.rs", "pub fn g() -> super::Renamed {}"),
        ("low/c.rs", "impl super::a::A { fn top(_: crate::Top) {} }"),
        (
            "low/d.rs",
            "/// See [`crate::Top`].
             impl Clone for super::Renamed {}
             #[cfg(any(test, fuzzing))] impl crate::Top {}",
        ),
    ]);
    let library = Library::parse(&|file| files.get(file).map(|text| text.to_string()));
    assert_eq!(
        library.violations(&["high", "low"]),
        [
            "cycle: low/a.rs uses low/b.rs (g)\n       low/b.rs uses low/a.rs (A)",
            "upward: low/c.rs uses high.rs (Top)",
            "spread: low/c.rs implements A of low/a.rs",
        ]
    );
}
