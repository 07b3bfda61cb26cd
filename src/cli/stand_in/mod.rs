//! `cuvmm stand-in`: a library in the driver's place, on which cudarc and typed buffers run with no GPU.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use super::{Failure, Status};

const SOURCE: &str = include_str!("driver.cpp");

pub(super) fn build(folder: &Path) -> Result<String, Failure> {
    let refusal = |problem: String| Failure(Status::BadInput, problem);
    let unwritable = |error| refusal(format!("{} can't be written: {error}", folder.display()));
    let library =
        fs::create_dir_all(folder).and_then(|()| folder.canonicalize()).map_err(unwritable)?;
    // Only cudarc and cuvmm look for this name first. A real driver has `.1` after it.
    let library = library.join("libcuda.so");
    if library.is_symlink() || fs::read(&library).is_ok_and(|it| !is_stand_in(&it)) {
        return Err(refusal(format!(
            "{} is another library: name an empty folder",
            library.display()
        )));
    }
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o"]).arg(&library);
    let compiled = compiler.stdin(Stdio::piped()).spawn().and_then(|mut child| {
        child.stdin.take().map_or(Ok(()), |mut input| input.write_all(SOURCE.as_bytes()))?;
        child.wait()
    });
    match compiled {
        Ok(status) if status.success() => {
            Ok(format!("built {}: put its folder first in LD_LIBRARY_PATH", library.display()))
        }
        Ok(status) => Err(Failure(Status::Fault, format!("the compiler ended with {status}"))),
        Err(error) => {
            Err(Failure(Status::Fault, format!("the compiler `c++` can't be run: {error}")))
        }
    }
}

fn is_stand_in(library: &[u8]) -> bool {
    const MARK: &[u8] = b"stand-in driver: ";
    library.windows(MARK.len()).any(|it| it == MARK)
}
