//! What the errors of S3, GCS and Azure mean, and their remedies.

use modelcache_manifest::{Error, Reason, quoted};

use crate::{
    explanation::Explanation,
    file::changed,
    headers,
    http::{Reply, host, misbehaved},
};

pub fn refusal(reply: &Reply) -> Error {
    let host = host(&reply.url);
    let answer = reply.answer();
    match reply.response.status().as_u16() {
        // An expired session is a 400, and Azure answers 409 to a caller with no key.
        status @ (400 | 401 | 403 | 409) => Error::new(
            Reason::AccessDenied,
            format!("{host} refuses access ({answer}); {}", remedy(status, &reply.said)),
        ),
        404 => Error::new(
            Reason::SourceNotFound,
            format!("{host} has no such bucket or object ({answer}); check the name, the endpoint and the credentials"),
        ).concerning_credentials(),
        412 => changed("it has another generation now".into()),
        301 => {
            let region = headers::text(reply.response.headers(), "x-amz-bucket-region").unwrap_or("another");
            misbehaved(&reply.url, format!("says that the bucket is in the region {}", quoted(region)))
        }
        _ => reply.unexpected(),
    }
}

fn remedy(status: u16, said: &Explanation) -> &'static str {
    match said.code.as_str() {
        "RequestTimeTooSkewed" => "set this machine's clock right",
        "InvalidObjectState" | "BlobArchived" | "BlobBeingRehydrated" => {
            "restore the object from the archive tier, or exclude it"
        }
        "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException" | "InvalidRegion" => {
            "set AWS_REGION to the bucket's region"
        }
        "SignatureDoesNotMatch" => {
            "check the secret key of the credentials, and any proxy that rewrites requests"
        }
        "InvalidAccessKeyId" => {
            "give credentials that this endpoint knows; temporary ones may have expired"
        }
        "AuthorizationFailure" => "let this network through the storage account's firewall",
        "AuthorizationPermissionMismatch" => {
            "give the identity the role Storage Blob Data Reader, or the SAS the rights r and l"
        }
        "KeyBasedAuthenticationNotPermitted" => {
            "give the credentials of an Entra identity, since the account takes no keys"
        }
        "AccountIsDisabled" | "AllAccessDisabled" | "accountDisabled" => {
            "ask its owner to enable the account"
        }
        _ if said.mentions("expir") || said.mentions("time frame") => {
            "the credentials have expired: give new ones"
        }
        _ if said.mentions("kms") => {
            "let the identity decrypt with the object's KMS key, and keep that key enabled"
        }
        _ if said.mentions("requester pays") => {
            "copy the model to another bucket, since requester pays is not supported"
        }
        "" | "InvalidToken" | "InvalidAuthenticationInfo" => GIVE_CREDENTIALS,
        _ if status == 400 => "check the endpoint, the region and the path",
        _ => GIVE_CREDENTIALS,
    }
}

const GIVE_CREDENTIALS: &str = "give credentials that are current, and may list and read there";
