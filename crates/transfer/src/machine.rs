//! The cores and the memory that this process may use.

use std::{fs, path::Path};

/// It is assumed where the system does not say, as on macOS.
const DEFAULT_MEMORY_BYTES: u64 = 4 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub cores: usize,
    pub memory_bytes: u64,
}

impl Machine {
    /// Both figures respect a container's limits.
    pub fn detect() -> Self {
        Self {
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            memory_bytes: memory_bytes(Path::new("/")).unwrap_or(DEFAULT_MEMORY_BYTES),
        }
    }
}

/// The least of the machine's memory, and the limits of the process's cgroup and those above it.
fn memory_bytes(root: &Path) -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let meminfo = read("proc/meminfo".as_ref());
    let total = meminfo.strip_prefix("MemTotal:")?;
    let total_kib: u64 = total.split_whitespace().next()?.parse().ok()?;

    let cgroups = Path::new("sys/fs/cgroup");
    let mut limit_files = vec![cgroups.join("memory/memory.limit_in_bytes")];
    let membership = read("proc/self/cgroup".as_ref());
    if let Some(own) = membership
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))
    {
        let groups = Path::new(own).ancestors();
        limit_files.extend(groups.map(|group| cgroups.join(group).join("memory.max")));
    }
    let limits = limit_files
        .iter()
        .filter_map(|file| read(file).trim().parse().ok());
    limits.chain([total_kib << 10]).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_of_either_cgroup_version_counts() {
        let root = tempfile::tempdir().unwrap();
        let after_writing = |path: &str, content: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
            memory_bytes(root.path()).unwrap()
        };
        assert_eq!(after_writing("proc/meminfo", "MemTotal:   8 kB\n"), 8192);
        assert_eq!(after_writing("proc/self/cgroup", "0::/a/b\n"), 8192);
        assert_eq!(after_writing("sys/fs/cgroup/a/b/memory.max", "max\n"), 8192);
        assert_eq!(after_writing("sys/fs/cgroup/a/memory.max", "7000\n"), 7000);
        assert_eq!(after_writing("sys/fs/cgroup/memory.max", "6000\n"), 6000);
        let version_1 = "sys/fs/cgroup/memory/memory.limit_in_bytes";
        assert_eq!(after_writing(version_1, "5000\n"), 5000);
    }
}
