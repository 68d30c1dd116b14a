//! The profiles of AWS's config and credentials files, as botocore puts them together. No I/O.
//!
//! Some things that botocore fails on are read as they were meant: quotes or a comment after a key, uneven indentation,
//! and a section that is named as in the other file.

use std::collections::BTreeMap;

use configparser::ini::{Ini, IniDefault};
use modelcache_manifest::{Error, Result, decoded_text, quoted};
use serde::{Deserialize, Serialize};

pub const MAX_ROLES: usize = 8;

/// A credential's name, and its value.
type Entry = (String, String);

/// By the words of each section's name.
#[derive(Default)]
pub struct File(BTreeMap<Vec<String>, Settings>);

/// A nested one is named like `s3.addressing_style`.
#[derive(Clone, Default)]
pub struct Settings(BTreeMap<String, String>);

pub struct Profiles {
    pub config: File,
    pub credentials: File,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Role {
    pub arn: String,
    pub external_id: Option<String>,
    pub session_name: Option<String>,
}

/// Where the first key comes from.
#[derive(Debug, PartialEq)]
pub enum Login {
    Keys(Vec<Entry>),
    WebIdentity { role: String, token_file: String },
    Process(String),
    Sso,
    None,
}

impl File {
    pub fn parse(content: &[u8]) -> Result<Self> {
        let mut dialect = IniDefault::default();
        dialect.case_sensitive = true;
        dialect.multiline = true;
        dialect.enable_inline_comments = false;
        dialect.default_section = "DEFAULT".into();
        let text = decoded_text(content)?
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        let sections = Ini::new_from_defaults(dialect).read(text);
        let sections = sections.map_err(|error| {
            Error::invalid(format!("it is malformed at {error}; mend that line"))
        })?;
        let section = |(name, values): (String, _)| {
            (
                shlex::split(&name).unwrap_or(vec![name]),
                Settings::new(values),
            )
        };
        Ok(Self(sections.into_iter().map(section).collect()))
    }

    /// The first of these sections that exists, with what `[DEFAULT]` gives to all.
    fn section(&self, names: &[&[&str]]) -> Settings {
        let named = |name: &[&str]| {
            self.0
                .iter()
                .find(|(words, _)| words.join(" ") == name.join(" "))
                .map(|it| it.1.clone())
        };
        match names.iter().find_map(|name| named(name)) {
            Some(own) => named(&["DEFAULT"]).unwrap_or_default().and(own),
            None => Settings::default(),
        }
    }
}

impl Settings {
    fn new(values: impl IntoIterator<Item = (String, Option<String>)>) -> Self {
        let mut settings = BTreeMap::new();
        for (name, value) in values {
            let value = value.unwrap_or_default();
            let (first, indented) = value.split_once('\n').unwrap_or((&value, ""));
            // Lines below a name with no value are its block.
            let block = if first.is_empty() {
                format!("{name}.")
            } else {
                String::new()
            };
            for (inner, value) in indented
                .lines()
                .filter_map(|line| line.split_once(['=', ':']))
            {
                settings.insert(
                    format!("{block}{}", inner.trim()).to_ascii_lowercase(),
                    value.trim().to_owned(),
                );
            }
            settings.insert(name.to_ascii_lowercase(), first.to_owned());
        }
        settings.retain(|_, value| !value.is_empty());
        Self(settings)
    }

    fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// For a value that cannot have spaces.
    pub fn word(&self, name: &str) -> Option<&str> {
        Some(
            self.get(name)?
                .split_whitespace()
                .next()?
                .trim_matches(['"', '\'']),
        )
    }

    /// Those that `wanted` takes, under the names of their variables.
    fn entries(&self, wanted: impl Fn(&str) -> bool) -> Vec<Entry> {
        let entry = |name: &String| {
            Some((
                format!(
                    "AWS_{}",
                    name.trim_start_matches("aws_").to_ascii_uppercase()
                ),
                self.word(name)?.into(),
            ))
        };
        self.0
            .keys()
            .filter(|name| wanted(name))
            .filter_map(entry)
            .collect()
    }

    fn keys(&self) -> Option<Login> {
        let is_key = |name: &str| name.contains("access_key") || name.ends_with("_token");
        let entries = self.entries(is_key);
        entries
            .iter()
            .any(|(name, _)| name == "AWS_ACCESS_KEY_ID")
            .then_some(Login::Keys(entries))
    }
}

impl Profiles {
    fn in_config(&self, name: &str) -> Settings {
        self.config.section(&[&["profile", name], &[name]])
    }

    fn in_credentials(&self, name: &str) -> Settings {
        self.credentials.section(&[&[name], &["profile", name]])
    }

    pub fn settings(&self, name: &str) -> Settings {
        self.in_config(name).and(self.in_credentials(name))
    }

    /// The region, the endpoints, and where the bucket's name goes. A later entry wins.
    pub fn places(&self, name: &str) -> Vec<Entry> {
        let profile = self.settings(name);
        let services = self
            .config
            .section(&[&["services", profile.word("services").unwrap_or_default()]]);
        let in_host = match profile.word("s3.addressing_style") {
            Some("virtual") => Some("true"),
            Some("path") => Some("false"),
            _ => None,
        };
        let nested = [
            // The AWS CLI's endpoint plugin reads this one.
            ("AWS_S3_ENDPOINT", profile.word("s3.endpoint_url")),
            ("AWS_ENDPOINT_URL_S3", services.word("s3.endpoint_url")),
            ("AWS_ENDPOINT_URL_STS", services.word("sts.endpoint_url")),
            ("S3_USE_VIRTUAL_BUCKET", in_host),
        ];
        let mut entries =
            profile.entries(|name| name.contains("region") || name.contains("endpoint"));
        entries.extend(
            nested
                .into_iter()
                .filter_map(|(name, value)| Some((name.into(), value?.into()))),
        );
        entries
    }

    /// The roles to assume, in their order, and the login that assumes the first.
    pub fn login(&self, name: &str) -> Result<(Vec<Role>, Login)> {
        let mut roles = Vec::new();
        let mut current = name.to_owned();
        while roles.len() <= MAX_ROLES {
            let profile = self.settings(&current);
            let source = profile.get("source_profile").map(String::from);
            let has_source = source.is_some() || profile.get("credential_source").is_some();
            // A source that has keys ends the chain, so a profile may be its own.
            let ends_chain = !roles.is_empty() && profile.keys().is_some();
            let Some(arn) = profile
                .word("role_arn")
                .filter(|_| has_source && !ends_chain)
            else {
                return Ok((roles, self.own_login(&current)));
            };
            let text = |name| profile.get(name).map(String::from);
            roles.insert(
                0,
                Role {
                    arn: arn.into(),
                    external_id: text("external_id"),
                    session_name: text("role_session_name"),
                },
            );
            match source {
                Some(source) => current = source,
                None => return Ok((roles, Login::None)),
            }
        }
        let flaw = format!("leads in a circle, or through more than {MAX_ROLES} roles");
        Err(Error::invalid(format!(
            "the source_profile of the AWS profile {} {flaw}; mend it",
            quoted(name)
        )))
    }

    fn own_login(&self, name: &str) -> Login {
        let profile = self.settings(name);
        if let Some((role, token_file)) = profile
            .word("role_arn")
            .zip(profile.get("web_identity_token_file"))
        {
            return Login::WebIdentity {
                role: role.into(),
                token_file: token_file.into(),
            };
        }
        let process = || {
            profile
                .get("credential_process")
                .map(|command| Login::Process(command.into()))
        };
        let login = self
            .in_credentials(name)
            .keys()
            .or_else(process)
            .or_else(|| self.in_config(name).keys());
        login.unwrap_or(if profile.get("sso_role_name").is_some() {
            Login::Sso
        } else {
            Login::None
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profiles(config: &str, credentials: &str) -> Profiles {
        let [config, credentials] =
            [config, credentials].map(|text| File::parse(text.as_bytes()).unwrap());
        Profiles {
            config,
            credentials,
        }
    }

    fn keys(id: &str) -> Login {
        Login::Keys(vec![("AWS_ACCESS_KEY_ID".into(), id.into())])
    }

    #[test]
    fn a_profile_is_read_as_people_write_it() {
        let text = "[default]\rregion=a\r[ profile \"work\" ] # mine\r# aws_access_key_id = old\rAWS_Access_Key_ID = \"id\" ; new\r region: b";
        let profiles = profiles(text, "");
        assert_eq!(profiles.login("work").unwrap().1, keys("id"));
        assert_eq!(profiles.places("work"), [("AWS_REGION".into(), "b".into())]);
    }

    #[test]
    fn roles_are_assumed_from_the_source_outwards() {
        let config = "[profile a]\nrole_arn=A\nsource_profile=b\n[profile b]\nrole_arn=B\nsource_profile=b\n\
            [profile loop]\nrole_arn=L\nsource_profile=loop";
        let profiles = profiles(config, "[b]\naws_access_key_id=id");
        let arns = |name| {
            profiles.login(name).map(|(roles, login)| {
                (
                    roles.into_iter().map(|it| it.arn).collect::<String>(),
                    login,
                )
            })
        };
        assert_eq!(arns("a").unwrap(), ("A".into(), keys("id")));
        assert_eq!(arns("b").unwrap(), ("B".into(), keys("id")));
        assert!(arns("loop").unwrap_err().message.contains("in a circle"));
    }
}
