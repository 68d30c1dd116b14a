//! A real tmpfs in a mount namespace of the test's own, and a way to corrupt a file.

use std::{
    fs,
    io::ErrorKind,
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
};

use super::{MIB, Process, Sandbox};

/// A tmpfs that a test can fill or remount. It is unmounted when `holder`, the process that keeps
/// its namespace alive, ends.
pub struct Disk<'a> {
    sandbox: &'a Sandbox,
    holder: Process,
    /// The mount point as seen from outside the namespace.
    root: String,
}

impl<'a> Disk<'a> {
    pub fn new(sandbox: &'a Sandbox, size: &str) -> Self {
        let script = format!(
            "mkdir -p disk && mount -t tmpfs -o size={size} tmpfs disk && echo mounted >&2 \
             && exec sleep 86400"
        );
        let mut holder = sandbox.spawn_program(
            "unshare",
            &["--map-root-user", "--mount", "sh", "-c", &script],
        );
        holder.logged("mounted");

        Self {
            root: format!("/proc/{}/root{}", holder.id(), sandbox.path("disk")),
            sandbox,
            holder,
        }
    }

    pub fn remount(&self, options: &str) {
        let holder = self.holder.id().to_string();
        let options = format!("remount,{options}");
        let mount_point = self.sandbox.path("disk");
        let args = [
            "--target",
            &holder,
            "--user",
            "--mount",
            "--preserve-credentials",
            "mount",
            "-o",
            &options,
            &mount_point,
        ];
        self.sandbox
            .spawn_program("nsenter", &args)
            .finish()
            .succeeds();
    }

    /// Fills the disk with one file, and returns its path.
    pub fn fill(&self) -> String {
        let path = format!("{}/filler", self.root);
        let error = fs::write(&path, vec![1; 64 * MIB]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
        path
    }

    pub fn cache(&self) -> String {
        format!("{}/cache", self.root)
    }
}

/// Flips one bit of a file as a failing disk would, with no change of its size or modification
/// time.
pub fn flip_bit(path: &Path, offset: u64) {
    let modified = path.metadata().unwrap().modified().unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
    let file = fs::File::options()
        .read(true)
        .write(true)
        .open(path)
        .unwrap();

    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
    file.set_modified(modified).unwrap();
}
