//! Parses AWS's config and credentials files, and merges their profiles as botocore does. It does
//! no I/O.
//!
//! Some mistakes that botocore fails on are accepted: quotes around a key, a comment after it,
//! uneven indentation, and a section that is named in the style of the other file.

use std::collections::BTreeMap;

use configparser::ini::{Ini, IniDefault};
use modelcache_manifest::{Error, Result, decoded_text, quoted};
use serde::{Deserialize, Serialize};

pub const MAX_ROLES: usize = 8;

/// A credential's name, and its value.
type Entry = (String, String);

/// The sections of one file, keyed by the words of each section's name.
#[derive(Default)]
pub struct File(BTreeMap<Vec<String>, Settings>);

/// The settings of one section. A nested setting has a name like `s3.addressing_style`.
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

/// How a profile gets its key.
#[derive(Debug)]
pub struct RoleChain {
    /// The roles to assume, in order.
    pub roles: Vec<Role>,
    /// The login that assumes the first role, or that is used directly if there is none.
    pub login: Login,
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
            Error::invalid(format!("it is malformed at {error}; fix that line"))
        })?;

        let mut file = Self::default();
        for (name, values) in sections {
            let words = shlex::split(&name).unwrap_or(vec![name]);
            file.0.insert(words, Settings::new(values));
        }
        Ok(file)
    }

    /// The first of these sections that exists, on top of the settings in `[DEFAULT]`.
    fn section(&self, names: &[&[&str]]) -> Settings {
        let named = |name: &[&str]| {
            self.0
                .iter()
                .find(|(words, _)| words.join(" ") == name.join(" "))
                .map(|(_, settings)| settings.clone())
        };
        match names.iter().find_map(|name| named(name)) {
            Some(section) => named(&["DEFAULT"]).unwrap_or_default().and(section),
            None => Settings::default(),
        }
    }
}

impl Settings {
    fn new(values: impl IntoIterator<Item = (String, Option<String>)>) -> Self {
        let mut settings = BTreeMap::new();
        for (name, value) in values {
            let value = value.unwrap_or_default();
            let (first_line, indented) = value.split_once('\n').unwrap_or((&value, ""));

            // Indented lines are nested under a name that has no value. Below any other name they
            // are ordinary settings.
            let prefix = if first_line.is_empty() {
                format!("{name}.")
            } else {
                String::new()
            };
            for line in indented.lines() {
                if let Some((inner_name, inner_value)) = line.split_once(['=', ':']) {
                    let full_name = format!("{prefix}{}", inner_name.trim()).to_ascii_lowercase();
                    settings.insert(full_name, inner_value.trim().to_owned());
                }
            }
            settings.insert(name.to_ascii_lowercase(), first_line.to_owned());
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

    /// Reads a value that cannot have spaces, without its quotes or a comment after it.
    pub fn first_word(&self, name: &str) -> Option<&str> {
        let word = self.get(name)?.split_whitespace().next()?;
        Some(word.trim_matches(['"', '\'']))
    }

    /// The settings that `is_wanted` accepts, under the names of the equivalent variables.
    fn entries(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Entry> {
        let mut entries = Vec::new();
        for name in self.0.keys() {
            if is_wanted(name)
                && let Some(value) = self.first_word(name)
            {
                let suffix = name.trim_start_matches("aws_").to_ascii_uppercase();
                entries.push((format!("AWS_{suffix}"), value.to_owned()));
            }
        }
        entries
    }

    /// The login with this section's own keys, if it has any.
    fn keys(&self) -> Option<Login> {
        let is_key = |name: &str| name.contains("access_key") || name.ends_with("_token");
        let entries = self.entries(is_key);
        let has_key_id = entries.iter().any(|(name, _)| name == "AWS_ACCESS_KEY_ID");
        has_key_id.then_some(Login::Keys(entries))
    }
}

impl Profiles {
    fn in_config(&self, name: &str) -> Settings {
        self.config.section(&[&["profile", name], &[name]])
    }

    fn in_credentials(&self, name: &str) -> Settings {
        self.credentials.section(&[&[name], &["profile", name]])
    }

    /// A profile's settings from both files. The credentials file wins.
    pub fn settings(&self, name: &str) -> Settings {
        self.in_config(name).and(self.in_credentials(name))
    }

    /// A profile's region, endpoints and addressing style. A later entry wins.
    pub fn places(&self, name: &str) -> Vec<Entry> {
        let profile = self.settings(name);
        let services_name = profile.first_word("services").unwrap_or_default();
        let services = self.config.section(&[&["services", services_name]]);
        let is_virtual_hosted = match profile.first_word("s3.addressing_style") {
            Some("virtual") => Some("true"),
            Some("path") => Some("false"),
            _ => None,
        };
        let nested = [
            // The AWS CLI's endpoint plugin reads this one.
            ("AWS_S3_ENDPOINT", profile.first_word("s3.endpoint_url")),
            (
                "AWS_ENDPOINT_URL_S3",
                services.first_word("s3.endpoint_url"),
            ),
            (
                "AWS_ENDPOINT_URL_STS",
                services.first_word("sts.endpoint_url"),
            ),
            ("S3_USE_VIRTUAL_BUCKET", is_virtual_hosted),
        ];

        let mut entries =
            profile.entries(|name| name.contains("region") || name.contains("endpoint"));
        for (variable, value) in nested {
            if let Some(value) = value {
                entries.push((variable.to_owned(), value.to_owned()));
            }
        }
        entries
    }

    /// Follows `source_profile` from this profile until one has a login of its own.
    pub fn login(&self, name: &str) -> Result<RoleChain> {
        let mut roles = Vec::new();
        let mut current = name.to_owned();
        while roles.len() <= MAX_ROLES {
            let profile = self.settings(&current);
            let source = profile.get("source_profile").map(String::from);
            let has_source = source.is_some() || profile.get("credential_source").is_some();
            // A source that has keys ends the chain, so a profile may be its own source.
            let ends_chain = !roles.is_empty() && profile.keys().is_some();

            let arn = match profile.first_word("role_arn") {
                Some(arn) if has_source && !ends_chain => arn,
                _ => {
                    let login = self.own_login(&current);
                    return Ok(RoleChain { roles, login });
                }
            };
            let role = Role {
                arn: arn.into(),
                external_id: profile.get("external_id").map(String::from),
                session_name: profile.get("role_session_name").map(String::from),
            };
            roles.insert(0, role);

            let Some(source) = source else {
                let login = Login::None;
                return Ok(RoleChain { roles, login });
            };
            current = source;
        }

        let problem = format!("leads in a circle, or through more than {MAX_ROLES} roles");
        Err(Error::invalid(format!(
            "the source_profile of the AWS profile {} {problem}; fix it",
            quoted(name)
        )))
    }

    fn own_login(&self, name: &str) -> Login {
        let profile = self.settings(name);
        if let Some(role) = profile.first_word("role_arn")
            && let Some(token_file) = profile.get("web_identity_token_file")
        {
            Login::WebIdentity {
                role: role.into(),
                token_file: token_file.into(),
            }
        } else if let Some(keys) = self.in_credentials(name).keys() {
            keys
        } else if let Some(command) = profile.get("credential_process") {
            Login::Process(command.into())
        } else if let Some(keys) = self.in_config(name).keys() {
            keys
        } else if profile.get("sso_role_name").is_some() {
            Login::Sso
        } else {
            Login::None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profiles(config: &str, credentials: &str) -> Profiles {
        Profiles {
            config: File::parse(config.as_bytes()).unwrap(),
            credentials: File::parse(credentials.as_bytes()).unwrap(),
        }
    }

    fn keys(id: &str) -> Login {
        Login::Keys(vec![("AWS_ACCESS_KEY_ID".into(), id.into())])
    }

    #[test]
    fn a_profile_is_read_as_people_write_it() {
        let text = "[default]\rregion=a\r[ profile \"work\" ] # mine\r\
                    # aws_access_key_id = old\rAWS_Access_Key_ID = \"id\" ; new\r region: b";
        let profiles = profiles(text, "");
        assert_eq!(profiles.login("work").unwrap().login, keys("id"));
        assert_eq!(profiles.places("work"), [("AWS_REGION".into(), "b".into())]);
    }

    #[test]
    fn roles_are_assumed_from_the_source_outwards() {
        let config = "[profile a]\nrole_arn=A\nsource_profile=b\n\
            [profile b]\nrole_arn=B\nsource_profile=b\n\
            [profile loop]\nrole_arn=L\nsource_profile=loop";
        let profiles = profiles(config, "[b]\naws_access_key_id=id");
        let arns = |name| {
            profiles.login(name).map(|chain| {
                let arns: String = chain.roles.into_iter().map(|role| role.arn).collect();
                (arns, chain.login)
            })
        };
        assert_eq!(arns("a").unwrap(), ("A".into(), keys("id")));
        assert_eq!(arns("b").unwrap(), ("B".into(), keys("id")));
        assert!(arns("loop").unwrap_err().message.contains("in a circle"));
    }
}
