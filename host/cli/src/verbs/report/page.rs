//! A report as one HTML file.
//!
//! No text of a user becomes markup. It travels as JSON in a data block, and the script puts it into text nodes. The
//! Content-Security-Policy lets only this script and this style run, and allows no request.

use std::{
    collections::HashMap,
    io::{self, Write},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    summary::{Entry, Summary},
    table::texts_of,
};
use crate::terminal::{plain, printable};

const PAGE: &str = include_str!("page/report.html");
const STYLE: &str = include_str!("page/report.css");
const SCRIPT: &str = include_str!("page/report.js");

pub(super) fn write(out: &mut impl Write, summary: &Summary) -> io::Result<()> {
    let hash = |text: &str| format!("'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(text)));
    let policy = format!(
        "default-src 'none'; script-src {}; style-src {}; base-uri 'none'; form-action 'none'; \
         require-trusted-types-for 'script'",
        hash(SCRIPT),
        hash(STYLE)
    );
    // The data goes in last, so that nothing in it is replaced.
    let page = PAGE
        .replacen("<!-- policy -->", &format!(r#"<meta http-equiv="Content-Security-Policy" content="{policy}">"#), 1)
        .replacen("<!-- style -->", &format!("<style>{STYLE}</style>"), 1)
        .replacen("<!-- script -->", &format!(r#"<script type="module">{SCRIPT}</script>"#), 1)
        .replacen(
            "<!-- data -->",
            &format!(r#"<script type="application/json" id="data">{}</script>"#, data(summary)),
            1,
        );
    out.write_all(page.as_bytes())
}

/// The type `Data` of the script. Results repeat their texts, so each text is listed once.
fn data(summary: &Summary) -> String {
    let (mut texts, mut positions) = (Vec::new(), HashMap::new());
    let mut position = |text: String| {
        *positions.entry(text).or_insert_with_key(|text| {
            texts.push(plain(text));
            texts.len() - 1
        })
    };
    let result = |entry: &Entry| {
        let groups = [&entry.workload, &entry.result.object].map(|object| object.group.clone());
        texts_of(entry).chain(groups).map(&mut position).collect::<Vec<_>>()
    };
    let results: Vec<_> = summary.results.iter().map(result).collect();
    let gaps: Vec<_> = summary.gaps.iter().map(|gap| printable(&gap.message)).collect();
    let data = json!({
        "scope": summary.scope, "time": summary.time, "gaps": gaps, "note": summary.note, "texts": texts,
        "results": results,
    });
    // Only a `<` can end the block or start a comment in it.
    data.to_string().replace('<', r"\u003c")
}
