use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt, symlink},
        net::UnixListener,
    },
    process::Command,
    time::{Duration, UNIX_EPOCH},
};

use tar::{Builder, EntryType, Header};
use tempfile::{TempDir, tempdir};

use super::*;

const LONG_AGO: Duration = Duration::new(1_700_000_000, 1_002_003);

fn kernels() -> TempDir {
    let folder = tempdir().unwrap();
    let root = folder.path();
    let deep = root.join("inductor").join("x".repeat(200));
    fs::create_dir_all(&deep).unwrap();
    fs::create_dir(root.join("empty")).unwrap();
    fs::write(root.join("inductor.lock"), "").unwrap();
    fs::write(root.join(OsStr::from_bytes(b"not utf-8 \xff")), "text").unwrap();
    fs::write(deep.join("kernel.so"), vec![7; 70_001]).unwrap();
    fs::set_permissions(deep.join("kernel.so"), Permissions::from_mode(0o4700)).unwrap();
    symlink("/usr/include", root.join("include")).unwrap();
    UnixListener::bind(root.join("socket")).unwrap();
    for path in [deep.join("kernel.so"), deep] {
        let file = File::open(path).unwrap();
        file.set_modified(UNIX_EPOCH + LONG_AGO).unwrap();
    }
    folder
}

fn tar_of(folder: &Path) -> Vec<u8> {
    Listing::of(folder).unwrap().read(0..u64::MAX).unwrap()
}

fn assert_has_kernels(root: &Path) {
    let deep = root.join("inductor").join("x".repeat(200));
    let kernel = deep.join("kernel.so");
    assert_eq!(fs::read(&kernel).unwrap(), vec![7; 70_001]);
    assert_eq!(kernel.metadata().unwrap().mode() & 0o7100, 0o100);
    for path in [&kernel, &deep] {
        let modified = path.metadata().unwrap().modified().unwrap();
        assert_eq!(modified, UNIX_EPOCH + LONG_AGO);
    }
    let link = fs::read_link(root.join("include")).unwrap();
    assert_eq!(link, Path::new("/usr/include"));
    assert!(root.join(OsStr::from_bytes(b"not utf-8 \xff")).is_file());
    assert!(root.join("empty").is_dir() && root.join("inductor.lock").is_file());
    assert!(!root.join("socket").exists());
}

#[test]
fn a_folder_comes_back_with_its_dates_and_links() {
    let restored = tempdir().unwrap();
    unpack(&tar_of(kernels().path())[..], restored.path()).unwrap();
    assert_has_kernels(restored.path());

    clear(restored.path()).unwrap();
    assert_eq!(fs::read_dir(restored.path()).unwrap().count(), 0);
}

#[test]
fn the_systems_tar_reads_the_archive() {
    let restored = tempdir().unwrap();
    let archive = restored.path().join("cache.tar");
    fs::write(&archive, tar_of(kernels().path())).unwrap();
    let ran = Command::new("tar")
        .args(["-xf", "cache.tar"])
        .current_dir(&restored)
        .output();
    assert!(ran.as_ref().unwrap().status.success(), "{ran:?}");
    assert_has_kernels(restored.path());
}

#[test]
fn ranges_of_any_length_add_up_to_the_tar() {
    let folder = kernels();
    let listing = Listing::of(folder.path()).unwrap();
    let whole = tar_of(folder.path());
    assert_eq!(whole.len() as u64, listing.tar_bytes());
    for length in [61, 512, 1537, 50_000] {
        let starts = (0..listing.tar_bytes()).step_by(length as usize);
        let parts = starts.flat_map(|start| listing.read(start..start + length).unwrap());
        assert!(parts.eq(whole.iter().copied()), "{length}");
    }
}

#[test]
fn a_change_shows_in_the_fingerprint_and_a_lost_file_in_a_read() {
    let folder = kernels();
    let file = folder.path().join("graph");
    fs::write(&file, "one").unwrap();
    let before = Listing::of(folder.path()).unwrap();
    let fingerprint = || Listing::of(folder.path()).unwrap().fingerprint();
    assert_eq!(fingerprint(), before.fingerprint());

    File::open(&file).unwrap().set_modified(UNIX_EPOCH).unwrap();
    assert_ne!(fingerprint(), before.fingerprint());
    fs::remove_file(file).unwrap();
    let error = before.read(0..u64::MAX).unwrap_err();
    assert_eq!(error.reason, Reason::SourceChanged);
}

#[test]
fn a_folder_that_could_not_be_unpacked_is_not_packed() {
    let folder = tempdir().unwrap();
    fs::create_dir_all(folder.path().join("d/".repeat(MAX_DEPTH))).unwrap();
    unpack(&tar_of(folder.path())[..], tempdir().unwrap().path()).unwrap();

    fs::create_dir(folder.path().join("d/".repeat(MAX_DEPTH + 1))).unwrap();
    let error = Listing::of(folder.path()).err().unwrap();
    assert_eq!(error.reason, Reason::TooManyFiles);
}

/// Each entry is a type, a path and a link's target.
fn forged(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for (kind, path, target) in entries {
        let records = [("path", path.as_bytes()), ("linkpath", target.as_bytes())];
        builder.append_pax_extensions(records).unwrap();
        let content = if kind.is_file() { "owned" } else { "" };
        let mut header = Header::new_ustar();
        header.set_entry_type(*kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn a_hostile_archive_is_refused_and_writes_nothing_outside() {
    use EntryType::{Char, Directory, Fifo, GNUSparse, Link, Regular, Symlink};

    let outside = tempdir().unwrap();
    let victim = outside.path().join("victim");
    fs::write(&victim, "safe").unwrap();
    let modified = || outside.path().metadata().unwrap().modified().unwrap();
    let folder = outside.path().join("folder");
    fs::create_dir(&folder).unwrap();
    let before = modified();

    let absolute = format!("{}/new", outside.path().display());
    let long = "n".repeat(300);
    let huge = "n".repeat(1 << 20);
    let deep: Vec<_> = (1..=MAX_DEPTH + 1).map(|n| "d/".repeat(n)).collect();
    let deep: Vec<_> = deep.iter().map(|path| (Directory, &**path, "")).collect();
    let mut cut = forged(&[(Regular, "a", "")]);
    cut.truncate(3 * 512 + 2);

    for archive in [
        forged(&[(Regular, "../new", "")]),
        forged(&[(Regular, &absolute, "")]),
        forged(&[(Directory, "a", ""), (Regular, "a/../../new", "")]),
        forged(&[(Symlink, "a", ".."), (Regular, "a/new", "")]),
        forged(&[(Symlink, "a", ".."), (Symlink, "a/new", "x")]),
        forged(&[(Symlink, "a", ".."), (Directory, "a", "")]),
        forged(&[(Symlink, "a", ".."), (Directory, "a/.", "")]),
        forged(&[(Symlink, "a", "../victim"), (Regular, "a", "")]),
        forged(&[(Symlink, "a", "../new"), (Regular, "a", "")]),
        forged(&[(Link, "a", "../victim")]),
        forged(&[(Char, "a", "")]),
        forged(&[(Fifo, "a", "")]),
        forged(&[(GNUSparse, "a", "")]),
        forged(&[(Regular, "", "")]),
        forged(&[(Regular, "a\0b", "")]),
        forged(&[(Regular, &long, "")]),
        forged(&[(Regular, &huge, "")]),
        forged(&deep),
        cut,
        vec![b'x'; 2048],
    ] {
        let error = unpack(&archive[..], &folder).unwrap_err();
        assert_eq!(error.reason, Reason::UnsafeArchive, "{error}");
        clear(&folder).unwrap();
        assert_eq!(fs::read_to_string(&victim).unwrap(), "safe", "{error}");
        assert_eq!(modified(), before, "{error}");
    }
}
