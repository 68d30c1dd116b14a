//! The replicas of this node. A *replica* is one revision of one model on one node.
//!
//! [`set::Replicas`] owns the assignments, and a [`replica::Replica`] for each revision in them. A
//! replica's life is the enum in [`state`], and only its `step` function changes that.
//!
//! Each replica has one task, [`reconcile`], which makes it ready and retries until it is. The task
//! tries the disk first, then waits for a writer ([`writer_run`]), and otherwise downloads
//! ([`download`]) once the [`queue`] lets it. Other tasks may invalidate a replica, and give it its
//! demand, its route and its corrupt files. Every other step of its life is taken by its own task.
//!
//! No state here survives a crash. At the next start, a replica is ready if its folder is intact.

mod attempt;
pub mod download;
mod earlier_attempts;
pub mod id;
pub mod model_dir;
pub mod origin_access;
pub mod progress_file;
pub mod queue;
pub mod reconcile;
pub mod replica;
pub mod room;
mod seal;
pub mod set;
pub mod state;
pub mod view;
pub mod writer_run;
