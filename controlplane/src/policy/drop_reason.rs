//! Why the control plane drops a compile cache.

/// The names are public, as the label of a metric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DropReason {
    Unusable,
    PodsFail,
    Lost,
    Unused,
    TooMany,
    NotUploaded,
}

impl DropReason {
    pub const ALL: [Self; 6] = [
        Self::Unusable,
        Self::PodsFail,
        Self::Lost,
        Self::Unused,
        Self::TooMany,
        Self::NotUploaded,
    ];

    pub fn explain(self) -> &'static str {
        match self {
            Self::Unusable => "a pod has found the archive damaged or malformed",
            Self::PodsFail => "pods keep failing after they start with it",
            Self::Lost => "no node has the archive any more",
            Self::Unused => "no pod has used it for compileCaches.keepUnused",
            Self::TooMany => "the namespace has more than compileCaches.maxPerNamespace",
            Self::NotUploaded => "no pod has finished an upload",
        }
    }
}
