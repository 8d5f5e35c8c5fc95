//! Jinja's filters and functions for laying out text.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use minijinja::value::{Kwargs, Object, ObjectRepr, Rest, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::methods::{lines, padded};
use super::{Result, invalid, text_of};

pub(super) fn install(environment: &mut Environment) {
    environment.add_filter("indent", indent);
    environment.add_filter("truncate", truncate);
    environment.add_filter("wordwrap", wordwrap);
    environment.add_filter("center", |state: &State, value: &Value, rest: Rest<ValueOrKwargs>| {
        let [width] = bind(rest, ["width"])?;
        padded(state, &text_of(value)?, "center", number(width, 80)?, ' ')
    });
    environment.add_filter("wordcount", |value: &Value| {
        let count =
            |text: &str| text.split(|character| !is_in_a_word(character)).filter(|word| !word.is_empty()).count();
        text_of(value).map(|text| count(&text))
    });
    environment.add_filter("e", escape);
    environment.add_filter("escape", escape);
    environment.add_function("joiner", minijinja_contrib::globals::joiner);
    environment.add_function("cycler", |items: Rest<Value>| match items.is_empty() {
        true => Err(invalid("a cycler needs at least one item")),
        false => Ok(Value::from_object(Cycler { items: items.0, position: AtomicUsize::new(0) })),
    });
}

/// A call's arguments, whether given by place or by name. Those that are absent or none are None.
pub(super) fn bind<const N: usize>(rest: Rest<ValueOrKwargs>, names: [&str; N]) -> Result<[Option<Value>; N]> {
    let arguments: Vec<Value> = rest.0.into_iter().map(Value::from).collect();
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let mut bound = [const { None }; N];
    for (place, name) in names.into_iter().enumerate() {
        bound[place] = positional.get(place).cloned().or(named.get(name)?).filter(|value: &Value| !value.is_none());
    }
    named.assert_all_used()?;
    Ok(bound)
}

fn number(argument: Option<Value>, default: usize) -> Result<usize> {
    argument.map_or(Ok(default), usize::try_from)
}

fn flag(argument: Option<Value>, default: bool) -> bool {
    argument.map_or(default, |flag| flag.is_true())
}

fn is_in_a_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Unlike minijinja's, it leaves slashes alone and numbers the quotes in decimal.
fn escape(value: &Value) -> Result<Value> {
    const ENTITIES: [(char, &str); 5] = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    if value.is_safe() {
        return Ok(value.clone());
    }
    let replace = |text: String, (character, entity): (char, &str)| text.replace(character, entity);
    Ok(Value::from_safe_string(ENTITIES.into_iter().fold(text_of(value)?.into(), replace)))
}

/// Unlike minijinja's, it keeps a newline at the end.
fn indent(state: &State, value: &Value, rest: Rest<ValueOrKwargs>) -> Result<String> {
    let [width, first, blank] = bind(rest, ["width", "first", "blank"])?;
    let margin = match width.as_ref().and_then(Value::as_str) {
        Some(margin) => margin.into(),
        None => padded(state, "", "ljust", number(width, 4)?, ' ')?,
    };
    let (indents_first, indents_blank) = (flag(first, false), flag(blank, false));
    let text = format!("{}\n", text_of(value)?);
    let mut out = String::new();
    for (number, line) in lines(&text).enumerate() {
        state.consume_fuel(1 + (margin.len() + line.len()) as u64 / 64)?;
        let is_indented = if number == 0 { indents_first } else { indents_blank || !line.is_empty() };
        out.extend([if number == 0 { "" } else { "\n" }, if is_indented { &margin } else { "" }, line]);
    }
    Ok(out)
}

fn truncate(value: &Value, rest: Rest<ValueOrKwargs>) -> Result<String> {
    let [length, cuts_words, end, leeway] = bind(rest, ["length", "killwords", "end", "leeway"])?;
    let (text, length) = (text_of(value)?, number(length, 255)?);
    let end = end.map_or("...".into(), |end| end.to_string());
    let room = length.checked_sub(end.chars().count()).ok_or_else(|| invalid("the length is less than the end's"))?;
    if text.chars().count() <= length.saturating_add(number(leeway, 5)?) {
        return Ok(text.into());
    }
    let head: String = text.chars().take(room).collect();
    let whole_words = head.rsplit_once(' ').filter(|_| !flag(cuts_words, false)).map(|(words, _)| words);
    Ok(format!("{}{end}", whole_words.unwrap_or(&head)))
}

/// Python's `textwrap` on each line. minijinja's own breaks lines by Unicode's rules, which give other text.
fn wordwrap(state: &State, value: &Value, rest: Rest<ValueOrKwargs>) -> Result<String> {
    let [width, cuts_words, separator, at_hyphens] =
        bind(rest, ["width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let wrapper =
        Wrapper { width: number(width, 79)?, cuts_words: flag(cuts_words, true), at_hyphens: flag(at_hyphens, true) };
    if wrapper.width == 0 {
        return Err(invalid("the width must be above 0"));
    }
    let separator = separator.map_or("\n".into(), |separator| separator.to_string());
    let text = text_of(value)?;
    state.consume_fuel((text.len() as u64).saturating_mul(1 + separator.len() as u64) / 64)?;
    Ok(lines(&text).map(|line| wrapper.wrap(line).join(&separator)).collect::<Vec<_>>().join(&separator))
}

struct Wrapper {
    width: usize,
    cuts_words: bool,
    at_hyphens: bool,
}

impl Wrapper {
    fn wrap(&self, text: &str) -> Vec<String> {
        let characters: Vec<char> = text.chars().collect();
        let is_blank = |chunk: &[char]| chunk.iter().all(|&character| super::is_space(character));
        let mut chunks = self.chunks(&characters);
        chunks.reverse();
        let mut wrapped = Vec::new();
        while !chunks.is_empty() {
            chunks.pop_if(|first| !wrapped.is_empty() && is_blank(first));
            let mut line = Vec::new();
            let mut room = self.width;
            while let Some(chunk) = chunks.pop_if(|chunk| chunk.len() <= room) {
                room -= chunk.len();
                line.push(chunk);
            }
            if let Some(word) = chunks.pop_if(|word| word.len() > self.width && (self.cuts_words || line.is_empty())) {
                let (head, rest) = word.split_at(self.cut(word, room));
                line.push(head);
                chunks.extend((!rest.is_empty()).then_some(rest));
            }
            line.pop_if(|last| is_blank(last));
            wrapped.extend((!line.is_empty()).then(|| line.concat().into_iter().collect::<String>()));
        }
        wrapped
    }

    /// How much of a word that is wider than a line goes in the `room` that is left.
    fn cut(&self, word: &[char], room: usize) -> usize {
        if !self.cuts_words {
            return word.len();
        }
        let hyphen = word[..room].iter().rposition(|&character| character == '-');
        let follows_text =
            |&hyphen: &usize| self.at_hyphens && word[..hyphen].iter().any(|&character| character != '-');
        hyphen.filter(follows_text).map_or(room, |hyphen| hyphen + 1)
    }

    /// The runs of blanks, and the words or their parts between which a line may break.
    fn chunks<'t>(&self, text: &'t [char]) -> Vec<&'t [char]> {
        let is_blank = |at: usize| matches!(text[at], ' ' | '\t');
        let may_break = |&at: &usize| is_blank(at - 1) != is_blank(at) || self.at_hyphens && breaks_at_hyphen(text, at);
        let mut cuts: Vec<usize> = [0].into_iter().chain((1..text.len()).filter(may_break)).collect();
        cuts.extend((!text.is_empty()).then_some(text.len()));
        cuts.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect()
    }
}

/// A line may break after a hyphen between two runs of letters, and on both sides of a dash between words.
fn breaks_at_hyphen(text: &[char], at: usize) -> bool {
    let is_letter = |character: &char| is_in_a_word(*character) && !character.is_numeric();
    let (before, after) = text.split_at(at);
    let has_letters_before = match before {
        [.., first, '-', second, '-'] | [.., first, second, '-'] => is_letter(first) && is_letter(second),
        _ => false,
    };
    let has_letters_after = match after {
        [first, '-', second, ..] | [first, second, ..] => is_letter(first) && is_letter(second),
        _ => false,
    };
    let dash_start = at - before.iter().rev().take_while(|&&character| character == '-').take(1024).count();
    let dash_end = at + after.iter().take_while(|&&character| character == '-').take(1024).count();
    let ends_a_word = |character: &char| is_in_a_word(*character) || "!\"'&.,?".contains(*character);
    let is_dash = dash_end - dash_start >= 2
        && text[..dash_start].last().is_some_and(ends_a_word)
        && text.get(dash_end).is_some_and(|&character| is_in_a_word(character));
    has_letters_before && has_letters_after || is_dash && (at == dash_start || at == dash_end)
}

/// minijinja's own takes its items as one list, and has no `current` or `reset`.
#[derive(Debug)]
struct Cycler {
    items: Vec<Value>,
    position: AtomicUsize,
}

impl Object for Cycler {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        (key.as_str()? == "current").then(|| self.items[self.position.load(Relaxed) % self.items.len()].clone())
    }

    fn call_method(self: &Arc<Self>, _: &mut State, method: &str, _: &[Value]) -> Result<Value> {
        match method {
            "next" => Ok(self.items[self.position.fetch_add(1, Relaxed) % self.items.len()].clone()),
            "reset" => {
                self.position.store(0, Relaxed);
                Ok(().into())
            }
            _ => Err(Error::from(ErrorKind::UnknownMethod)),
        }
    }
}
