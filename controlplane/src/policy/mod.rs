//! Every decision about one model, as a pure function of its inputs and the time. No I/O.
//!
//! | Decision | Module |
//! | --- | --- |
//! | Which revisions exist | [`rollout`] |
//! | Which of them serves in each group | [`promotion`] |
//! | Which nodes hold a model that has `copies` | [`spread`] |
//! | What each daemon is told | [`assignment`] |
//! | Where each node downloads from | [`routes`], with `tree` |
//! | Which nodes hold up a download | [`bottleneck`] |
//! | Which files come from another model's copy | [`loans`] |
//! | When and where a writer runs | [`writer`] |
//! | Which node receives an upload, and how its copies are kept | [`uploads`] |
//! | The model's conditions | [`status`], with [`progress`] |
//!
//! The inputs are the model's [`placement`], which the backend supplies, and a [`member`] for each
//! node. What a node evicts is not decided here, but by its daemon.

pub mod assignment;
pub mod bottleneck;
pub mod condition;
pub mod drop_reason;
pub mod hub_files;
pub mod loans;
pub mod member;
mod meter;
pub mod placement;
pub mod progress;
pub mod promotion;
#[cfg(test)]
mod promotion_tests;
pub mod rollout;
pub mod routes;
pub mod scope;
pub mod spread;
pub mod status;
#[cfg(test)]
mod tests;
mod tree;
pub mod uploads;
pub mod verdicts;
pub mod writer;
