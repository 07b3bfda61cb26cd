//! How much of the host's memory can be pinned before the kernel would kill a process for it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::units::MIB;

/// For the program's own use of the host, which goes on growing.
const MARGIN: usize = 512 * MIB;

/// For each version of control groups: its folder, its limit, its usage, and the statistic for the page
/// cache that is dropped before anything is killed.
const VERSION_1: [&str; 4] =
    ["memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "];
const VERSION_2: [&str; 4] = ["", "memory.max", "memory.current", "inactive_file "];

/// The least of what the machine and the process's control groups have left. `root` is `/`, but in tests.
/// Where the system tells nothing, the driver alone decides.
pub(super) fn available(root: &Path) -> usize {
    let machine = figure(root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let groups = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let has_memory = controllers.split(',').any(|it| it == "memory");
        (has_memory || controllers.is_empty())
            .then_some((if has_memory { VERSION_1 } else { VERSION_2 }, Path::new(path)))
    });
    // A container may see its own group as the root, and a scheduler limits a parent.
    let left = groups.flat_map(|([folder, limit, usage, cache], path)| {
        path.ancestors().filter_map(move |group| {
            let group = root.join("sys/fs/cgroup").join(folder).join(group.strip_prefix("/").ok()?);
            let cache = figure(group.join("memory.stat"), cache).unwrap_or(0);
            let used = figure(group.join(usage), "")?.saturating_sub(cache);
            Some(figure(group.join(limit), "")?.saturating_sub(used))
        })
    });
    left.chain(machine).min().unwrap_or(usize::MAX).saturating_sub(MARGIN)
}

/// The number after `key` at the start of a line.
fn figure(file: PathBuf, key: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    fn gib_available(files: &[(&str, String)]) -> usize {
        let root = tempfile::tempdir().unwrap();
        let machine = ("proc/meminfo", "MemTotal: 1 kB\nMemAvailable:   67108864 kB\n".to_owned());
        for (name, text) in files.iter().chain([&machine]) {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        (available(root.path()) + MARGIN) / GIB
    }

    fn gib(count: usize) -> String {
        format!("{}\n", count * GIB)
    }

    #[test]
    fn with_no_group_the_machine_decides() {
        assert_eq!(gib_available(&[]), 64);
        assert!(available(Path::new("/absent")) > 1 << 60);
    }

    #[test]
    fn a_parents_limit_holds_and_its_page_cache_is_free() {
        let files = [
            ("proc/self/cgroup", "0::/job/step\n".to_owned()),
            ("sys/fs/cgroup/job/step/memory.max", "max\n".to_owned()),
            ("sys/fs/cgroup/job/step/memory.current", gib(1)),
            ("sys/fs/cgroup/job/memory.max", gib(16)),
            ("sys/fs/cgroup/job/memory.current", gib(15)),
            ("sys/fs/cgroup/job/memory.stat", format!("active_file 1\ninactive_file {}", gib(4))),
        ];
        assert_eq!(gib_available(&files), 5);
    }

    #[test]
    fn a_container_on_the_first_version_sees_its_group_as_the_root() {
        let files = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n".to_owned()),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", gib(8)),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", gib(5)),
        ];
        assert_eq!(gib_available(&files), 3);
    }
}
