//! The client side of `kubectl modelcache`. It runs on a user's machine, and reaches the cluster
//! with that user's own kubeconfig.
//!
//! | Module | Does |
//! | --- | --- |
//! | `cluster` | Connects, and tunnels to the control plane for those who may call it |
//! | `namespace` | Reads what a tenant may read: its own models and its catalog |
//! | `writing` | Writes the model that `push` or `import` sends to |
//! | `why`, `verdict`, `pod_state` | Gather the facts about a pod, and explain them |
//! | `compile_caches` | Lists those, and explains a pod's use of one |
//! | `inventory` | Lists which pods have which revisions |
//! | `doctor`, `workloads` | Check the installation, and the models and pods that use it |

mod cluster;
mod compile_caches;
mod doctor;
mod inventory;
mod namespace;
mod pod_state;
mod verdict;
mod why;
mod workloads;
mod writing;

pub use self::{
    cluster::Cluster,
    compile_caches::{CompileExplanation, ListedCompileCache},
    inventory::{Inventory, UsedRevision, UsingPod},
    verdict::{Explanation, Outcome},
    why::PodExplanation,
};
pub use super::crds::{catalog::CatalogGroup, former::FormerCacheSpec};
