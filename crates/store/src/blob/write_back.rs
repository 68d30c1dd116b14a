//! Bounds the dirty pages of all downloads of a process together.
//!
//! Dirty pages count against a pod's memory, and cannot be reclaimed. So each range is sent to the
//! disk as soon as it is written. A writer that takes the total past the limit waits for the oldest
//! ranges, whichever file they are of.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    ops::Range,
    sync::{Arc, Mutex, Weak},
};

/// It is enough to keep several NVMe disks busy.
const MAX_DIRTY_BYTES: u64 = 128 << 20;

#[derive(Default)]
pub struct WriteBack(Mutex<DirtyRanges<Weak<File>>>);

/// The ranges that may not have reached the disk yet, oldest first.
#[derive(Default)]
struct DirtyRanges<Owner> {
    ranges: VecDeque<(Owner, Range<u64>)>,
    bytes: u64,
}

impl<Owner> DirtyRanges<Owner> {
    /// Adds a range, and removes and returns those that its writer must wait for.
    fn add(&mut self, owner: Owner, range: Range<u64>, limit: u64) -> Vec<(Owner, Range<u64>)> {
        self.bytes += range.end - range.start;
        self.ranges.push_back((owner, range));

        let mut oldest = Vec::new();
        while self.bytes > limit
            && let Some((owner, range)) = self.ranges.pop_front()
        {
            self.bytes -= range.end - range.start;
            oldest.push((owner, range));
        }
        oldest
    }
}

impl WriteBack {
    /// Call it after each write. It fails only for an error of `file` itself.
    ///
    /// `file` must have been opened for this purpose alone. The kernel reports a write error once
    /// for each opening, and the file's final sync must still see one that is reported here.
    pub fn after_write(&self, file: &Arc<File>, range: Range<u64>) -> io::Result<()> {
        sync_range(file, &range, Step::Start)?;
        let oldest = {
            let mut dirty = self.0.lock().unwrap();
            dirty.add(Arc::downgrade(file), range, MAX_DIRTY_BYTES)
        };
        for (owner, range) in oldest {
            let Some(owner) = owner.upgrade() else {
                continue;
            };
            let outcome = sync_range(&owner, &range, Step::Wait);
            if Arc::ptr_eq(&owner, file) {
                outcome?;
            }
        }
        Ok(())
    }
}

enum Step {
    Start,
    Wait,
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "nix has no wrapper for sync_file_range")]
fn sync_range(file: &File, range: &Range<u64>, step: Step) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    use nix::{errno::Errno, libc};

    let flags = match step {
        Step::Start => libc::SYNC_FILE_RANGE_WRITE,
        Step::Wait => libc::SYNC_FILE_RANGE_WAIT_BEFORE,
    };
    let offset = range.start as _;
    let length = (range.end - range.start) as _;
    // SAFETY: the call takes no pointer, and the descriptor stays open while `file` is borrowed.
    let status = unsafe { libc::sync_file_range(file.as_raw_fd(), offset, length, flags) };
    match Errno::result(status) {
        Err(errno @ (Errno::EIO | Errno::ENOSPC | Errno::EDQUOT)) => Err(errno.into()),
        // Any other error means that the filesystem does not offer the call.
        _ => Ok(()),
    }
}

#[cfg(not(target_os = "linux"))]
fn sync_range(_: &File, _: &Range<u64>, _: Step) -> io::Result<()> {
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_covers_all_files_and_the_oldest_ranges_are_waited_for() {
        let mut dirty = DirtyRanges::default();
        assert_eq!(dirty.add("a", 0..4, 10), []);
        assert_eq!(dirty.add("b", 20..24, 10), []);
        assert_eq!(dirty.add("c", 0..2, 10), []);
        assert_eq!(dirty.add("c", 2..7, 10), [("a", 0..4), ("b", 20..24)]);
        assert_eq!(dirty.add("a", 4..7, 10), []);
    }
}
