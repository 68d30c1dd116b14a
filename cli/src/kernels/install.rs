//! Copies this program, its libraries and its dynamic loader into a folder. Started through that
//! loader, it runs in any image.

use std::{collections::BTreeSet, fs, io, path::Path};

use modelcache_manifest::{
    Error, Reason, Result,
    compile_cache::{LOADER, PROGRAM},
};

pub fn run(folder: &Path) -> Result<()> {
    copy_all(folder).map_err(|error| {
        let message = format!(
            "cannot copy this program to {}: {error}; check the node's disk",
            folder.display()
        );
        Error::new(Reason::CacheUnusable, message)
    })
}

fn copy_all(folder: &Path) -> io::Result<()> {
    fs::copy("/proc/self/exe", folder.join(PROGRAM))?;

    let maps = fs::read_to_string("/proc/self/maps")?;
    let files = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]));
    for path in BTreeSet::from_iter(files) {
        let name = path.rsplit('/').next().unwrap_or_default();
        if name.starts_with("ld-") {
            fs::copy(path, folder.join(LOADER))?;
        } else if name.contains(".so") {
            fs::copy(path, folder.join(name))?;
        }
    }
    Ok(())
}
