//! The header is what the source gives.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_true_to_the_code() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let source = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let (path, mut generated) = (root.join("include/cuvmm.h"), Vec::new());
    source.generate().unwrap().write(&mut generated);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    let is_current = fs::read(path).unwrap() == generated;
    assert!(is_current, "the header is out of date: UPDATE_HEADER=1 cargo test -p cuvmm-c");
}
