//! A real tmpfs, in a mount namespace of the test's own.

use std::fs;

use super::{MIB, Process, Sandbox};

/// The mount ends with the process that holds its namespace.
pub struct Disk<'a> {
    sandbox: &'a Sandbox,
    holder: Process,
    root: String,
}

impl<'a> Disk<'a> {
    pub fn new(sandbox: &'a Sandbox, size: &str) -> Self {
        let script = format!(
            "mkdir -p disk && mount -t tmpfs -o size={size} tmpfs disk && echo mounted >&2 && exec sleep 86400"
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
        let point = self.sandbox.path("disk");
        let args = [
            "--target",
            &holder,
            "--user",
            "--mount",
            "--preserve-credentials",
            "mount",
            "-o",
            &options,
            &point,
        ];
        self.sandbox
            .spawn_program("nsenter", &args)
            .finish()
            .succeeds();
    }

    pub fn fill(&self) -> String {
        let path = format!("{}/filler", self.root);
        assert_eq!(
            fs::write(&path, vec![1; 64 * MIB]).unwrap_err().kind(),
            std::io::ErrorKind::StorageFull
        );
        path
    }

    pub fn cache(&self) -> String {
        format!("{}/cache", self.root)
    }
}

/// As a disk would: with no sign in the file's size or date.
pub fn flip_bit(path: &std::path::Path, offset: u64) {
    use std::os::unix::fs::{FileExt, PermissionsExt};
    let date = path.metadata().unwrap().modified().unwrap();
    let mut byte = [0];
    fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
    let file = fs::File::options()
        .read(true)
        .write(true)
        .open(path)
        .unwrap();
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
    file.set_modified(date).unwrap();
}
