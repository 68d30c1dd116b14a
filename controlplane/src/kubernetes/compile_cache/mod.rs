//! Compile caches: which archive a pod gets, and which pod may upload one.
//!
//! 1. `webhook/compile_cache/` gives a pod the folder, and two containers that run our program in
//!    the server's image.
//! 2. `controllers/compile_cache/` derives the [`key`] of each such [`pod`], and puts it in the
//!    [`table`]. No pod states its own key.
//! 3. Those containers ask their node's daemon, which asks the [`advisor`]. That reads the table,
//!    and follows the pure [`advice`].
//! 4. For the first upload, the advisor creates a CompileCache. The controller gives that to the
//!    engine as a model, whose one revision is the archive. It also decides when that is dropped.
//!
//! The table is rebuilt from the cluster by each leader. A change of leader loses only whose turn
//! it is to upload, and the count of failed pods that have since been deleted.

pub mod advice;
pub mod advisor;
pub mod key;
pub mod pod;
pub mod recorder;
pub mod table;
#[cfg(test)]
pub mod tests;
mod turns;
