//! Reads a long stream of YAML documents, or a long `kind: List`, in pieces on all cores. Only one piece at a time is
//! held as a tree with positions.

use std::{collections::HashSet, sync::Arc};

use rayon::prelude::*;
use serde_json::Value;
use witgate_api::format::Formats;

use crate::{File, Manifest, Site};

const PIECE_BYTES: usize = 64 << 10;
/// Every core may hold a piece as a tree, which can take a hundred times its text.
const LARGEST_PIECE: usize = 512 << 10;
const ITEMS: &str = "\nitems:\n";

/// The objects of the documents that are `wanted`. None where the file has to be read as a whole: it is short, it may
/// use aliases, whose limit is for a whole file, it has a large object, or it has a fault to be placed.
pub(crate) fn read(
    file: &Arc<File>,
    formats: &Formats,
    wanted: &(impl Fn(&Value) -> bool + Sync),
) -> Option<Vec<Manifest>> {
    let text = file.text();
    if text.len() < PIECE_BYTES || !names_after('&', text).is_disjoint(&names_after('*', text)) {
        return None;
    }
    let start = Site::of_document(file, 0);
    if let Some((_, items)) = bare_list(text).filter(|(list, _)| wanted(list)) {
        let of_piece = |piece: &str| {
            // YAML has more line breaks than `\n`, after which a piece could hold another key.
            let mut part = only_document(&[ITEMS, piece].concat())
                .filter(|part| part.as_object().is_some_and(|fields| fields.len() == 1))?;
            let Value::Array(items) = part["items"].take() else { return None };
            items.into_iter().map(|item| start.clone().manifests(formats, item).ok()).collect()
        };
        let place = |site: &mut Site, index: usize| {
            site.steps = [&["items".into(), index.to_string()], &*site.steps].concat().into();
        };
        return in_parallel(split(items, "\n-"), of_piece, place);
    }
    let of_document =
        |value| if wanted(&value) { start.clone().manifests(formats, value).ok() } else { Some(Vec::new()) };
    let of_piece = |piece: &str| {
        witgate_yaml::parse(piece).ok()?.into_iter().map(|document| of_document(document.value)).collect()
    };
    in_parallel(split(text, "\n---"), of_piece, |site, index| site.document = index)
}

/// `read` gives the objects of each document or item in a piece, and `place` learns that one's index in the file.
fn in_parallel(
    pieces: Vec<&str>,
    read: impl Fn(&str) -> Option<Vec<Vec<Manifest>>> + Send + Sync,
    place: impl Fn(&mut Site, usize),
) -> Option<Vec<Manifest>> {
    if pieces.len() < 2 || pieces.iter().any(|piece| piece.len() > LARGEST_PIECE) {
        return None;
    }
    let pieces: Vec<_> = pieces.into_par_iter().map(read).collect::<Option<_>>()?;
    let mut all = Vec::new();
    for (index, objects) in pieces.into_iter().flatten().enumerate() {
        for mut object in objects {
            place(&mut object.site, index);
            all.push(object);
        }
    }
    Some(all)
}

/// A line that starts with `---` ends a document wherever it stands. One that starts with `-` ends an item, unless it is
/// inside quotes or brackets, and then the piece before it does not parse.
fn split<'a>(text: &'a str, marker: &str) -> Vec<&'a str> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    for (before, _) in text.match_indices(marker) {
        if before >= start + PIECE_BYTES && text[before + marker.len()..].starts_with([' ', '\r', '\n']) {
            pieces.push(&text[start..=before]);
            start = before + 1;
        }
    }
    pieces.push(&text[start..]);
    pieces
}

/// For one `kind: List` in the layout of `kubectl get -o yaml`: the List without its items, and their text.
fn bare_list(text: &str) -> Option<(Value, &str)> {
    let (before, rest) = text.split_at(text.find(ITEMS)? + ITEMS.len());
    let is_of_item = |line: &&str| line.starts_with([' ', '\n', '#']) || line.starts_with("- ");
    let (items, after) = rest.split_at(rest.split_inclusive('\n').take_while(is_of_item).map(str::len).sum());
    if !items.starts_with("- ") || before.len() + after.len() > PIECE_BYTES {
        return None;
    }
    // Text that only looks like the key, inside quotes, leaves the start unfinished.
    only_document(before)?.get("items")?;
    let list = only_document(&[before, "- item\n", after].concat())?;
    (list["kind"] == "List" && list["items"] == serde_json::json!(["item"])).then_some((list, items))
}

fn only_document(text: &str) -> Option<Value> {
    <[_; 1]>::try_from(witgate_yaml::parse(text).ok()?).ok().map(|[document]| document.value)
}

/// The start of whatever could be an anchor's or an alias's name.
fn names_after(sign: char, text: &str) -> HashSet<Vec<u8>> {
    let name = |(at, _)| {
        let rest: &[u8] = &text.as_bytes()[at + 1..];
        rest.iter().copied().take(8).take_while(|byte| !b" \t\r\n\0,[]{}:".contains(byte) && byte.is_ascii()).collect()
    };
    let may_be_name = |(at, _): &(usize, _)| !text[at + 1..].starts_with([' ', '\r', '\n']);
    text.match_indices(sign).filter(may_be_name).map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(last: &str) -> String {
        let document =
            |index| format!("--- # {index}\napiVersion: v1\nkind: A{index}\nrun: |\n  ls * 2>&1\n  ---\n---x: 1\n");
        (0..2_000).map(document).collect::<String>() + last
    }

    fn list(last: &str) -> String {
        let item = |index| format!("- apiVersion: v1\n  kind: A{index}\n# note\n  run: |+\n    - ls * 2>&1\n\n");
        format!("apiVersion: v1{ITEMS}{}{last}kind: List\n", (0..2_000).map(item).collect::<String>())
    }

    fn in_pieces(text: &str) -> Option<Vec<Manifest>> {
        read(&File::from_text("long.yaml", text), &Formats::default(), &|_| true)
    }

    #[test]
    fn pieces_give_the_objects_and_the_places_of_the_whole() {
        let inner = "{kind: List, items: [{apiVersion: v1, kind: Last}]}";
        for text in [stream(&format!("---\n---\n{inner}")), list(&format!("- {inner}\n"))] {
            let documents = witgate_yaml::parse(&text).unwrap().into_iter();
            let whole = documents.flat_map(|document| witgate_semantics::objects::collect(document.value).unwrap());
            let objects = in_pieces(&text).unwrap();
            assert!(
                objects.len() == 2_001
                    && whole.map(|(_, value)| value).eq(objects.iter().map(|object| Value::clone(&object.value)))
            );
            let lines: Vec<_> = text.lines().collect();
            for object in objects {
                assert!(lines[object.site.line("kind") - 1].contains(&format!("kind: {}", object.kind())));
            }
        }
    }

    #[test]
    fn aliases_and_faults_are_left_to_the_whole() {
        for last in
            ["a: &long-anchor-name 1\nb: *long-anchor-name", "a: &é 1\nb: [*é]", "kind: Again", "a: [", "---\na: 1"]
        {
            assert!(in_pieces(&stream(last)).is_none(), "{last}");
        }
        for last in ["- 1\n", "items: []\n", "-\n  kind: Unseen\n", "---\n", "- a: 'b\n", "  kind: Again\n"] {
            assert!(in_pieces(&list(last)).is_none(), "{last}");
        }
        assert!(in_pieces(&list("").replace("kind: List", "kind: PodList")).is_none());
    }
}
