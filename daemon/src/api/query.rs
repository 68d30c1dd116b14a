//! What a lookup asks for, and which assigned revisions could answer it. No I/O.

use std::fmt;

use modelcache_manifest::{
    Assignment, Desired, Error, Match, ModelKey, Name, Request, Result, Revision, Source,
};
use modelcache_proto::v1::{LookupRequest, LookupResponse};

use super::answer::miss;

pub type SourceParser = fn(&str) -> Result<Source>;

pub struct Query {
    pub namespace: Name,
    pub subject: Subject,
}

pub enum Subject {
    Name(Name),
    Source(Box<Request>),
}

/// A model that a query means.
pub struct Candidate<'a> {
    pub model: &'a Assignment,
    /// It is `None` while the model's source is unresolved.
    pub revision: Option<&'a Revision>,
}

impl Query {
    pub fn parse(request: &LookupRequest, parse_source: SourceParser) -> Result<Self> {
        let has_filters = request.unpack
            || !request.include.is_empty()
            || !request.exclude.is_empty()
            || !request.sha256.is_empty();
        let subject = match (request.source.trim(), request.name.trim()) {
            ("", "") => {
                return Err(Error::invalid(
                    "the question names no model; give its source or its name",
                ));
            }
            ("", _) if has_filters => {
                return Err(Error::invalid(
                    "filters and unpack go with a source; drop them for a name",
                ));
            }
            ("", name) => Subject::Name(name.parse()?),
            (source, "") => {
                let wanted = Request::of(
                    parse_source(source)?,
                    &request.include,
                    &request.exclude,
                    &request.sha256,
                )?;
                Subject::Source(Box::new(wanted.with_unpack(request.unpack)))
            }
            _ => {
                return Err(Error::invalid(
                    "give a model's source or its name, not both",
                ));
            }
        };
        Ok(Self {
            namespace: Name::namespace(&request.namespace)?,
            subject,
        })
    }

    /// No caller can ask this, since a name that it gives is never a compile cache's.
    pub fn is_for_a_compile_cache(&self) -> bool {
        let Subject::Name(name) = &self.subject else {
            return false;
        };
        let key = ModelKey {
            namespace: self.namespace.clone(),
            name: name.clone(),
        };
        key.is_compile_cache()
    }

    /// Returns the best first. A name means the model's current revision. A source means any
    /// revision that was resolved from it.
    pub fn candidates<'a>(&self, desired: &'a Desired) -> Vec<Candidate<'a>> {
        let wants_compile_cache = self.is_for_a_compile_cache();
        let is_visible = |model: &&Assignment| {
            model.is_open_to(&self.namespace) && model.key.is_compile_cache() == wants_compile_cache
        };
        let mut candidates = Vec::new();
        match &self.subject {
            Subject::Name(name) => {
                for model in desired
                    .models
                    .iter()
                    .filter(|model| model.key.name == *name)
                    .filter(is_visible)
                {
                    candidates.push(Candidate {
                        model,
                        revision: model.revisions.first(),
                    });
                }
            }
            Subject::Source(request) => {
                let source = request.source.to_string();
                for model in desired
                    .models
                    .iter()
                    .filter(|model| may_match(model, &source))
                    .filter(is_visible)
                {
                    add_matches(model, request, &mut candidates);
                }
            }
        }
        candidates.sort_by_key(|candidate| candidate.revision.is_none());
        candidates
    }

    /// The miss for a source that is among these revisions, but only with other filters.
    pub fn miss_for_other_selection<'a>(
        &self,
        mut revisions: impl Iterator<Item = &'a Revision>,
    ) -> Option<LookupResponse> {
        let Subject::Source(request) = &self.subject else {
            return None;
        };
        let other = revisions.find(|revision| {
            request.matches(&revision.identity, revision.commit.as_deref()) == Match::OtherSelection
        })?;
        let message = format!(
            "this node has {}, not {self}; ask with the same filters and unpack, or by name",
            other.identity
        );
        Some(miss("OtherSelection", message))
    }
}

/// A quick test by text. Comparing sources in full is slow, and a node may have a thousand.
fn may_match(model: &Assignment, source: &str) -> bool {
    let revision_may_match = |revision: &Revision| {
        revision.identity.source == source
            || revision.identity.written_as.as_deref() == Some(source)
            || revision
                .commit
                .as_ref()
                .is_some_and(|commit| source.ends_with(commit))
    };
    model.identity.source == source || model.all_revisions().any(revision_may_match)
}

fn add_matches<'a>(model: &'a Assignment, request: &Request, candidates: &mut Vec<Candidate<'a>>) {
    // A replaced revision answers only for a commit or a digest, since a branch has moved on.
    let earlier = if request.is_immutable() {
        &model.earlier[..]
    } else {
        &[]
    };
    for revision in model.revisions.iter().chain(earlier) {
        if request.matches(&revision.identity, revision.commit.as_deref()) == Match::Exact {
            candidates.push(Candidate {
                model,
                revision: Some(revision),
            });
        }
    }
    if request.matches(&model.identity, None) == Match::Exact {
        candidates.push(Candidate {
            model,
            revision: None,
        });
    }
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subject {
            Subject::Name(name) => write!(f, "{}/{name}", self.namespace),
            Subject::Source(request) => request.identity().fmt(f),
        }
    }
}
