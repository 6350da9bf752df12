//! JSON Web Tokens, as far as they need no public key.

use hmac::{
    Mac, SimpleHmac,
    digest::{Digest, core_api::BlockSizeUser},
};

use super::{
    Arguments, Builtin, Context,
    encoding::{base64_url, read_json},
    pure, truth,
};
use crate::value::Value;

pub(super) const BUILTINS: &[Builtin] = &[
    pure("io.jwt.decode", 1, |cx, [token, ..]| decode(cx, token.as_str()?.to_owned())),
    pure("io.jwt.verify_hs256", 2, verify::<sha2::Sha256>),
    pure("io.jwt.verify_hs384", 2, verify::<sha2::Sha384>),
    pure("io.jwt.verify_hs512", 2, verify::<sha2::Sha512>),
];

fn sections(token: &str) -> Option<[&str; 3]> {
    token.split('.').collect::<Vec<_>>().try_into().ok()
}

/// The header, the claims and the signature of the innermost token.
fn decode(cx: &mut Context, mut token: String) -> Option<Value> {
    let text = |section: &str| Some(String::from_utf8_lossy(&base64_url(section)?).into_owned());
    let object = |cx: &mut Context, text: &str| read_json(cx, text).filter(|value| value.as_object().is_some());
    loop {
        let [header, payload, signature] = sections(&token)?;
        let header = object(cx, &text(header)?).filter(|header| header.field("enc").is_none())?;
        let payload = text(payload)?;
        if header.field("cty").and_then(Value::as_str) != Some("JWT") {
            let signature: String = base64_url(signature)?.iter().map(|byte| format!("{byte:02x}")).collect();
            let parts = [header, object(cx, &payload)?, cx.string(signature)?];
            return cx.array(parts);
        }
        token = payload.trim_matches(['"', '\'']).to_owned();
    }
}

fn verify<D: Digest + BlockSizeUser>(_: &mut Context, [token, secret, ..]: &Arguments) -> Option<Value> {
    let [header, payload, signature] = sections(token.as_str()?)?;
    let mac = <SimpleHmac<D> as Mac>::new_from_slice(secret.as_str()?.as_bytes()).ok()?;
    truth(mac.chain_update([header, payload].join(".")).verify_slice(&base64_url(signature)?).is_ok())
}
