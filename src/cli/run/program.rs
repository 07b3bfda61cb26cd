//! Telling the programs that take no preloaded library.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use elf::endian::AnyEndian;
use elf::{ElfStream, abi};

/// Why it takes none, if that can be seen. It still runs, since its children may take one.
pub(super) fn obstacle(program: &OsStr) -> Option<&'static str> {
    let file = File::open(which::which(program).ok()?).ok()?;
    let (its, own) = (file.metadata().ok()?, fs::metadata("/proc/self").ok()?);
    let elf = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
    let [sets_user, sets_group] = [0o4000, 0o2000].map(|bit| its.mode() & bit != 0);
    if elf.ehdr.e_machine != abi::EM_X86_64 {
        Some("is not for x86-64")
    } else if !elf.segments().iter().any(|it| it.p_type == abi::PT_INTERP) {
        Some("is linked statically")
    } else if sets_user && its.uid() != own.uid() || sets_group && its.gid() != own.gid() {
        Some("runs as another user or group")
    } else {
        None
    }
}
