//! The core's files import one another in one direction only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Lowest first.
const CORE: [&str; 6] = ["types", "streams", "tables", "backing", "placement", "heap"];

/// A module is its path under `src`, with no extension.
fn file_of(module: &Path) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module);
    [path.with_extension("rs"), path.join("mod.rs")].into_iter().find(|it| it.is_file())
}

/// The modules that this one declares or uses.
fn imports_of(module: &Path) -> BTreeSet<PathBuf> {
    let text = fs::read_to_string(file_of(module).unwrap()).unwrap();
    let code = text.split("#[cfg(test)]").next().unwrap().lines().filter(|it| !it.contains("//"));
    let (code, mut found) = (Vec::from_iter(code).join(" "), BTreeSet::new());
    for statement in code.split(';') {
        let words = Vec::from_iter(statement.split_whitespace());
        if let [.., "mod", child] = words[..] {
            found.insert(module.join(child));
        } else if let Some(at) = words.iter().rposition(|&it| it == "use") {
            let tree = words[at + 1..].concat();
            let (prefix, leaves) = tree.split_once('{').unwrap_or((&tree, ""));
            let paths =
                leaves.trim_end_matches('}').split(',').map(|leaf| format!("{prefix}{leaf}"));
            found.extend(paths.filter_map(|path| resolve(module, &path)));
        }
    }
    found.remove(module);
    found
}

fn resolve(from: &Path, path: &str) -> Option<PathBuf> {
    let mut names = path.split("::");
    let mut module = match names.next()? {
        "crate" => PathBuf::new(),
        "super" => from.parent()?.into(),
        "self" => from.into(),
        _ => return None,
    };
    module.extend(names);
    module.ancestors().find(|it| file_of(it).is_some()).map(Path::to_owned)
}

#[test]
fn the_core_has_no_import_cycle() {
    let layer = |module: &Path| CORE.iter().position(|it| module.starts_with(it));
    let (mut left, mut unread) = (BTreeMap::new(), Vec::from(CORE.map(PathBuf::from)));
    while let Some(module) = unread.pop() {
        let mut imports = imports_of(&module);
        let is_above = |it: &&PathBuf| {
            it.starts_with("allocator") || it.starts_with("adapters") || layer(it) > layer(&module)
        };
        assert_eq!(imports.iter().find(is_above), None, "{module:?} imports from above");
        imports.retain(|it| layer(it).is_some());
        unread.extend(imports.iter().filter(|it| !left.contains_key(*it)).cloned());
        left.insert(module, imports);
    }
    assert!(left[Path::new("heap/free")].contains(Path::new("heap/state")));

    while let Some(leaf) = left.keys().find(|it| left[*it].iter().all(|it| !left.contains_key(it)))
    {
        left.remove(&leaf.clone());
    }
    assert!(left.is_empty(), "these are in a cycle, or import one: {:?}", left.keys());
}
