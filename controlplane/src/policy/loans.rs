//! Decides from which node a revision borrows a file that another revision has too.
//!
//! Two pins have the same file if they give it the same fetch key. Each pin was resolved with its
//! own model's credentials, so a loan gives no model anything that the origin would refuse it.

use std::collections::{HashMap, HashSet};

use modelcache_manifest::{
    Digest, FetchKey, Loan, ModelKey, NodeName, Peer, Pin, PinId, Route, Supply,
};

use super::{member::Member, routes::Routes};

/// A smaller file is cheaper to read again than to lend.
pub const MIN_LENT_BYTES: u64 = 1 << 20;
/// Only this many of a revision's largest files are lent, which bounds the size of a route.
const MAX_LENT_FILES: usize = 512;
const MAX_LENT_UPLOADED_FILES: usize = 4096;
/// A file's lender is chosen from this many nodes of each other revision.
const MAX_HOLDERS: usize = 32;

/// A file of a pin that is large enough to be lent.
#[derive(Clone, Copy, Debug)]
pub struct LargeFile {
    pub index: usize,
    pub share: usize,
    /// Whether the pin has its digest, so that the borrower need not trust the lender.
    pub has_digest: bool,
    /// A hash of the origin's version. A digest that a user gave takes its place in the fetch key,
    /// and may be that of a version which the origin no longer has.
    pub version: Option<Digest>,
}

pub type LargeFiles = HashMap<FetchKey, LargeFile>;

pub fn large_files(pin: &Pin) -> LargeFiles {
    let shares = pin.shares();
    let mut files: Vec<_> = pin.files().iter().enumerate().collect();
    // An upload's files have no origin, so even the smallest are lent.
    let (least_bytes, most_files) = if pin.is_uploaded() {
        (1, MAX_LENT_UPLOADED_FILES)
    } else {
        (MIN_LENT_BYTES, MAX_LENT_FILES)
    };
    files.retain(|(_, file)| file.size.is_none_or(|size| size >= least_bytes));
    files.sort_by_key(|(_, file)| std::cmp::Reverse(file.size));

    // A daemon fetches and serves the first of the paths that have the same key.
    let mut large = LargeFiles::new();
    for (index, file) in files.into_iter().take(most_files) {
        large.entry(pin.fetch_key(file)).or_insert(LargeFile {
            index,
            share: shares[index],
            has_digest: file.has_digest(),
            version: file.version.as_ref().map(Digest::of),
        });
    }
    large
}

/// Another revision that has some of the same files.
pub struct Lender<'a> {
    pub model: &'a ModelKey,
    pub pin: PinId,
    pub files: &'a LargeFiles,
    pub members: &'a [Member],
    /// Its routes, if it is being fetched and began first. Only then may it be waited for, since
    /// two revisions must not wait for each other.
    pub routes: Option<&'a Routes>,
}

/// The revision that is being fetched.
pub struct Borrower<'a> {
    pub model: &'a ModelKey,
    pub files: &'a LargeFiles,
    /// The nodes of its groups.
    pub nodes: HashSet<&'a NodeName>,
}

impl Borrower<'_> {
    /// The loans for the files that a node's route has it read from the origin.
    pub fn loans(&self, node: &NodeName, route: &Route, lenders: &[Lender]) -> Vec<Loan> {
        let mut loans = Vec::new();
        for (key, file) in self.files {
            if route.supplies.get(file.share) == Some(&Supply::Origin) {
                loans.extend(self.loan(node, key, file, lenders));
            }
        }
        loans.sort_by_key(|loan| loan.file);
        loans
    }

    fn loan(
        &self,
        node: &NodeName,
        key: &FetchKey,
        file: &LargeFile,
        lenders: &[Lender],
    ) -> Option<Loan> {
        let mut offers = Vec::new();
        for lender in lenders {
            let Some(lent) = lender
                .files
                .get(key)
                .filter(|lent| lent.version == file.version)
            else {
                continue;
            };
            let holders = lender.members.iter().filter(|member| {
                lender.has_or_reads(member, lent)
                    && (file.has_digest || self.trusts(lender, member))
            });
            offers.extend(
                holders
                    .take(MAX_HOLDERS)
                    .map(|member| (lender, lent, member)),
            );
        }

        // The choice is the same each round, and differs between files to spread the load.
        let (lender, lent, member) = offers.into_iter().max_by_key(|(lender, _, member)| {
            let score = Digest::of_fields([member.name.as_str().as_bytes(), &key.0.0]);
            (member.has(lender.pin), member.name == *node, score)
        })?;
        // Within one node, the requests for a fetch key share a download by themselves.
        (member.name != *node).then(|| Loan {
            file: file.index,
            lender: Peer {
                node: member.name.clone(),
                address: member.address.clone(),
            },
            model: lender.model.clone(),
            pin: lender.pin,
            lent_file: lent.index,
        })
    }

    /// The sender of a file without a digest decides its content. So that must be a node to which
    /// the model's own namespace has assigned it.
    fn trusts(&self, lender: &Lender, node: &Member) -> bool {
        lender.model.namespace == self.model.namespace || self.nodes.contains(&node.name)
    }
}

impl Lender<'_> {
    fn has_or_reads(&self, member: &Member, file: &LargeFile) -> bool {
        let route = self.routes.and_then(|routes| routes.get(&member.name));
        let reads_origin =
            route.is_some_and(|route| route.supplies.get(file.share) == Some(&Supply::Origin));
        member.is_connected && (member.has(self.pin) || reads_origin)
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::{ReplicaReport, ReplicaState};

    use super::*;

    struct Case {
        namespace: &'static str,
        node: &'static str,
        state: ReplicaState,
        began_first: bool,
        has_digest: bool,
        version: &'static str,
    }

    /// The other revision is ready on another namespace's node.
    const READY: Case = Case {
        namespace: "other",
        node: "theirs",
        state: ReplicaState::Ready,
        began_first: false,
        has_digest: true,
        version: "latest",
    };

    /// Whether the node `reader` gets a loan. Its model is also assigned to the node `ours`.
    fn is_lent(case: Case) -> bool {
        let pin = PinId(Digest::of("pin"));
        let own_model = ModelKey::parse("own", "m").unwrap();
        let other_model = ModelKey::parse(case.namespace, "n").unwrap();
        let member = |node: &str| {
            let replica = ReplicaReport::new(other_model.clone(), pin, case.state.clone(), 0, 0);
            Member::reporting(node.parse().unwrap(), replica)
        };
        let files = |index, version: &str| {
            let file = LargeFile {
                index,
                share: 0,
                has_digest: case.has_digest,
                version: Some(Digest::of(version)),
            };
            LargeFiles::from([(FetchKey(Digest::of("key")), file)])
        };
        let reads_origin = Route {
            supplies: vec![Supply::Origin],
            ..Route::default()
        };
        let routes = Routes::from([(case.node.parse().unwrap(), reads_origin.clone())]);

        let lender = Lender {
            model: &other_model,
            pin,
            files: &files(7, case.version),
            members: &[member(case.node)],
            routes: case.began_first.then_some(&routes),
        };
        let own_nodes = ["reader", "ours"].map(|node| node.parse().unwrap());
        let borrower = Borrower {
            model: &own_model,
            files: &files(3, "latest"),
            nodes: own_nodes.iter().collect(),
        };
        let loans = borrower.loans(&"reader".parse().unwrap(), &reads_origin, &[lender]);
        for loan in &loans {
            assert_eq!(loan.lender.node.as_str(), case.node);
            assert_eq!((loan.file, loan.lent_file), (3, 7));
        }
        !loans.is_empty()
    }

    #[test]
    fn a_file_is_lent_by_another_node_that_has_it_or_began_to_read_it_first() {
        let fetching = |began_first| Case {
            state: ReplicaState::Fetching,
            began_first,
            ..READY
        };
        let on_the_same_node = Case {
            node: "reader",
            ..READY
        };
        let lent = [READY, fetching(true), fetching(false), on_the_same_node].map(is_lent);
        assert_eq!(lent, [true, true, false, false]);
    }

    #[test]
    fn naming_the_digest_of_an_overwritten_object_gets_no_loan() {
        assert!(!is_lent(Case {
            version: "earlier",
            ..READY
        }));
    }

    #[test]
    fn a_file_without_a_digest_is_lent_only_by_a_node_that_the_namespace_has_chosen() {
        let from = |namespace, node| Case {
            namespace,
            node,
            has_digest: false,
            ..READY
        };
        let cases = [
            from("other", "theirs"),
            from("other", "ours"),
            from("own", "theirs"),
        ];
        assert_eq!(cases.map(is_lent), [false, true, true]);
    }
}
