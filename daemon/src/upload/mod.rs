//! Takes in revisions that have no origin.
//!
//! | Module | Does |
//! | --- | --- |
//! | [`call`] | Serves the streaming call, and commits its revision with the control plane |
//! | `caller` | Speaks the call's protocol |
//! | [`receiver`] | Makes room for an offer, stores its files, and publishes them |
//! | [`sender`] | Lets the fetcher read from whoever has the files, as from an origin |
//! | [`take_up`] | Gives a model the commit that a carried cache folder holds |
//!
//! A revision is published on this node before it is committed, so no other node hears of one that
//! none has. After a crash between the two, its folder is an orphan, and the next upload finds its
//! files stored.

pub mod call;
mod caller;
pub mod receiver;
pub mod sender;
pub mod take_up;
