//! What a mirror of the Hub asks the Hub, and remembers of it. The daemon's Hub endpoint uses it
//! with its callers' tokens, and the control plane with none.
//!
//! | Module | Holds |
//! | --- | --- |
//! | `query` | The questions. No I/O |
//! | `answer`, `tree` | The answers. No I/O |
//! | `upstream` | The requests to the Hub |
//! | `memo` | Recent answers, and the rules for using an old one |

mod answer;
mod memo;
mod query;
mod tree;
mod upstream;

pub use self::{
    answer::{Answer, Dated, Refusal, RepoInfo},
    memo::{Memo, Terms},
    query::{Query, Repo, RepoKind, Subject},
    tree::{Entry, Tree},
    upstream::{HubToken, Upstream},
};
