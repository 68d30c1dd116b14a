//! What a lookup asks, and which assigned revisions could answer it. No I/O.

use std::fmt;

use modelcache_manifest::{Assignment, Desired, Error, Identity, Match, Name, Request, Result, Revision, Source};
use modelcache_proto::v1::{LookupRequest, LookupResponse};

pub struct Question {
    pub namespace: Name,
    pub subject: Subject,
}

pub enum Subject {
    Name(Name),
    Source(Box<Request>),
}

/// A model that the question means. It has no revision while its source is unresolved.
pub type Candidate<'a> = (&'a Assignment, Option<&'a Revision>);

impl Question {
    pub fn parse(asked: &LookupRequest) -> Result<Self> {
        Self::parse_with(asked, str::parse)
    }

    pub fn parse_with(asked: &LookupRequest, read: fn(&str) -> Result<Source>) -> Result<Self> {
        let is_filtered =
            asked.unpack || !(asked.include.is_empty() && asked.exclude.is_empty() && asked.sha256.is_empty());
        let subject = match (asked.source.trim(), asked.name.trim()) {
            ("", "") => return Err(Error::invalid("the question names no model; give its source or its name")),
            ("", _) if is_filtered => {
                return Err(Error::invalid("filters and unpack go with a source; drop them for a name"));
            }
            ("", name) => Subject::Name(name.parse()?),
            (source, "") => {
                let request = Request::of(read(source)?, &asked.include, &asked.exclude, &asked.sha256)?;
                Subject::Source(request.with_unpack(asked.unpack).into())
            }
            _ => return Err(Error::invalid("give a model's source or its name, not both")),
        };
        Ok(Self { namespace: Name::namespace(&asked.namespace)?, subject })
    }

    /// The best first. A name means the current revision; a source means any that was made for it.
    pub fn candidates<'a>(&self, desired: &'a Desired) -> Vec<Candidate<'a>> {
        let mut found = Vec::new();
        let asked =
            if let Subject::Source(request) = &self.subject { request.source.to_string() } else { String::new() };
        // Comparing sources in full is slow, and a node may have a thousand.
        let may_fit = |model: &&Assignment| match &self.subject {
            Subject::Name(name) => *name == model.key.name,
            Subject::Source(_) => {
                let is_near = |it: &Revision| {
                    it.identity.source == asked
                        || it.identity.written_as.as_ref() == Some(&asked)
                        || it.commit.as_ref().is_some_and(|it| asked.ends_with(it))
                };
                model.identity.source == asked || model.all_revisions().any(is_near)
            }
        };
        for model in desired.models.iter().filter(may_fit).filter(|model| model.is_open_to(&self.namespace)) {
            match &self.subject {
                Subject::Name(_) => found.push((model, model.revisions.first())),
                Subject::Source(request) => {
                    let fits = |it: &&Revision| request.matches(&it.identity, it.commit.as_deref()) == Match::Exact;
                    // A branch has moved on from a replaced revision.
                    let earlier = model.earlier.iter().filter(|_| request.is_immutable());
                    found.extend(
                        model.revisions.iter().chain(earlier).filter(fits).map(|revision| (model, Some(revision))),
                    );
                    if request.matches(&model.identity, None) == Match::Exact {
                        found.push((model, None));
                    }
                }
            }
        }
        found.sort_by_key(|(_, revision)| revision.is_none());
        found
    }

    /// The miss for a source that is held only with other filters. `held` comes with each commit.
    pub fn other_selection<'a>(
        &self,
        mut held: impl Iterator<Item = (&'a Identity, Option<&'a str>)>,
    ) -> Option<LookupResponse> {
        let Subject::Source(request) = &self.subject else { return None };
        let (other, _) = held.find(|(identity, commit)| request.matches(identity, *commit) == Match::OtherSelection)?;
        Some(miss(
            "OtherSelection",
            format!("this node has {other}, not {self}; ask with the same filters and unpack, or by name"),
        ))
    }
}

pub fn miss(reason: &str, message: String) -> LookupResponse {
    LookupResponse { reason: reason.into(), message, ..LookupResponse::default() }
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subject {
            Subject::Name(name) => write!(f, "{}/{name}", self.namespace),
            Subject::Source(request) => request.identity().fmt(f),
        }
    }
}
