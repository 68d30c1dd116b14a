//! Checks a pod's service-account token against the API server's public keys. No I/O.

use std::time::SystemTime;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use modelcache_manifest::Name;
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use serde::Deserialize;

const AUDIENCE: &str = "modelcache";
const CLOCK_SKEW_SECONDS: u64 = 60;

/// A JWK set.
#[derive(Deserialize)]
pub struct TokenKeys {
    keys: Vec<Key>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Key {
    kty: String,
    crv: String,
    n: String,
    e: String,
    x: String,
    y: String,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    aud: Vec<String>,
    exp: u64,
    #[serde(default)]
    nbf: u64,
}

fn decode(text: &str) -> Vec<u8> {
    BASE64_URL_SAFE_NO_PAD.decode(text).unwrap_or_default()
}

impl Key {
    /// The key decides the algorithm. The token's header is never read, so it cannot choose a weak one.
    fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        let on_curve = |curve| {
            UnparsedPublicKey::new(curve, [vec![4], decode(&self.x), decode(&self.y)].concat())
                .verify(message, signature)
        };
        let outcome = match (self.kty.as_str(), self.crv.as_str()) {
            ("RSA", _) => RsaPublicKeyComponents {
                n: decode(&self.n),
                e: decode(&self.e),
            }
            .verify(&signature::RSA_PKCS1_2048_8192_SHA256, message, signature),
            ("EC", "P-256") => on_curve(&signature::ECDSA_P256_SHA256_FIXED),
            ("EC", "P-384") => on_curve(&signature::ECDSA_P384_SHA384_FIXED),
            _ => return false,
        };
        outcome.is_ok()
    }
}

impl TokenKeys {
    /// Returns the namespace of the token's service account, or what is wrong with the token.
    pub fn namespace(&self, token: &str, now: SystemTime) -> Result<Name, &'static str> {
        let (signed, signature) = token.rsplit_once('.').unwrap_or_default();
        if !self
            .keys
            .iter()
            .any(|key| key.has_signed(signed.as_bytes(), &decode(signature)))
        {
            return Err("the token is not signed by this cluster");
        }
        let payload = decode(signed.split_once('.').unwrap_or_default().1);
        let claims: Claims =
            serde_json::from_slice(&payload).map_err(|_| "the token is not a projected one")?;
        let now = now
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs();
        if !claims.aud.iter().any(|audience| audience == AUDIENCE) {
            return Err("the token is for another audience");
        }
        if now > claims.exp.saturating_add(CLOCK_SKEW_SECONDS)
            || now + CLOCK_SKEW_SECONDS < claims.nbf
        {
            return Err("the token has expired, or the node's clock is wrong");
        }
        let account = claims
            .sub
            .strip_prefix("system:serviceaccount:")
            .and_then(|account| account.split_once(':'));
        account
            .and_then(|(namespace, _)| namespace.parse().ok())
            .ok_or("the token is not a service account's")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ring::{
        rand::SystemRandom,
        signature::{ECDSA_P256_SHA256_FIXED_SIGNING as P256, EcdsaKeyPair, KeyPair},
    };
    use serde_json::json;

    use super::*;

    fn encode(bytes: impl AsRef<[u8]>) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }

    #[test]
    fn only_a_current_token_of_this_cluster_for_us_names_a_namespace() {
        let random = SystemRandom::new();
        let [ours, theirs] = [(); 2].map(|()| {
            EcdsaKeyPair::from_pkcs8(
                &P256,
                EcdsaKeyPair::generate_pkcs8(&P256, &random)
                    .unwrap()
                    .as_ref(),
                &random,
            )
            .unwrap()
        });
        let (x, y) = ours.public_key().as_ref()[1..].split_at(32);
        let keys = json!({ "keys": [{ "kty": "OKP" }, { "kty": "EC", "crv": "P-256", "x": encode(x), "y": encode(y) }] });
        let keys: TokenKeys = serde_json::from_value(keys).unwrap();
        let unsigned = |namespace: &str, audience: &str| {
            let claims = json!({ "sub": format!("system:serviceaccount:{namespace}:app"), "aud": [audience], "nbf": 1000, "exp": 2000 });
            format!(
                "{}.{}",
                encode(r#"{"alg":"ES256"}"#),
                encode(claims.to_string())
            )
        };
        let signature =
            |key: &EcdsaKeyPair, text: &str| encode(key.sign(&random, text.as_bytes()).unwrap());
        let check = |text: &str, signature: &str, at| {
            keys.namespace(
                &format!("{text}.{signature}"),
                SystemTime::UNIX_EPOCH + Duration::from_secs(at),
            )
        };

        let good = unsigned("team", AUDIENCE);
        let for_the_api = unsigned("team", "kubernetes");
        assert_eq!(
            check(&good, &signature(&ours, &good), 1500)
                .unwrap()
                .as_str(),
            "team"
        );
        for (outcome, cause) in [
            (check(&good, &signature(&theirs, &good), 1500), "not signed"),
            (check(&good, "", 1500), "not signed"),
            (
                check(&unsigned("other", AUDIENCE), &signature(&ours, &good), 1500),
                "not signed",
            ),
            (
                check(&for_the_api, &signature(&ours, &for_the_api), 1500),
                "audience",
            ),
            (check(&good, &signature(&ours, &good), 2061), "expired"),
            (check(&good, &signature(&ours, &good), 939), "clock"),
        ] {
            assert!(outcome.unwrap_err().contains(cause), "{cause}");
        }
    }
}
