/* Strings that are not JSON's, for which llguidance does not read the schema. */
#include <string.h>

#include "assistant/calendar.h"
#include "assistant/grammar.h"

#define ANY "(?s:.*)"
#define TIME SECOND "(\\.\\d+)?(Z|[+-]" CLOCK ")"
#define LABEL "[A-Za-z\\d]([A-Za-z\\d-]{0,61}[A-Za-z\\d])?"
#define BYTE "(25[0-5]|(2[0-4]|1\\d|[1-9]?)\\d)"
#define IN_URI "([\\w.~!$&'()*+,;=:@/?-]|%[\\da-fA-F]{2})*"

static const char *const FORMATS[][2] = {
    {"date", DATE},
    {"time", TIME},
    {"date-time", DATE "T" TIME},
    {"duration", "P(\\d+W|(\\d+[YMD])+|(\\d+[YMD])*T(\\d+[HMS])+)"},
    {"hostname", LABEL "(\\." LABEL ")*"},
    {"email", "[\\w+-]+(\\.[\\w+-]+)*@" LABEL "(\\." LABEL ")+"},
    {"ipv4", BYTE "(\\." BYTE "){3}"},
    {"uri", "[A-Za-z][A-Za-z\\d+.-]*:" IN_URI "(#" IN_URI ")?"},
    {"uuid", "[\\da-fA-F]{8}(-[\\da-fA-F]{4}){3}-[\\da-fA-F]{12}"},
};

const char *quoted(const char *text) {
    Json string = json_of(text);
    return json_written(&string);
}

static void add(Bytes *text, const char *more) { bytes_add(text, more, strlen(more)); }

/* In a schema, \d and \w are ASCII's. Nothing in the pattern may end Lark's slashes or line. */
static void add_regex(Bytes *lexeme, const char *pattern) {
    static const char *const CLASSES[] = {"[0-9]", "[^0-9]", "[0-9a-zA-Z_]", "[^0-9a-zA-Z_]"};
    static const char LETTERS[] = "dDwW";
    add(lexeme, "/");
    for (const char *at = pattern; *at; at++) {
        bool is_escaped = *at == '\\' && at[1] && at++;
        const char *class = is_escaped ? strchr(LETTERS, *at) : NULL;
        if (class) add(lexeme, CLASSES[class - LETTERS]);
        else if (strncmp(at, JSON_NUL, 2) == 0) add(lexeme, "\\x00"), at++;
        else if (*at == '/' || (uint8_t)*at < ' ' || (*at == '\\' && !is_escaped))
            add(lexeme, formatted("\\x%02x", *at));
        else bytes_add(lexeme, at - is_escaped, 1 + is_escaped);
    }
    add(lexeme, "/ & ");
}

/* A schema's pattern may match anywhere in the text, but for those branches with anchors. */
static const char *searching(const char *pattern) {
    Bytes whole = {0};
    for (const char *at = pattern;; at++) {
        const char *start = at, *last = at;
        bool is_in_class = false;
        for (int depth = 0; *at && (*at != '|' || depth || is_in_class); at++) {
            last = at;
            if (*at == '\\' && at[1]) at++;
            else if (*at == '[' || *at == ']') is_in_class = *at == '[';
            else if (!is_in_class) depth += (*at == '(') - (*at == ')');
        }
        bool at_start = *start == '^', at_end = *last == '$';
        add(&whole, at_start ? "" : ANY);
        bytes_add(&whole, start + at_start, at - at_end - start - at_start);
        add(&whole, at_end ? "" : ANY);
        if (!*at) return whole.items;
        add(&whole, "|");
    }
}

static const char *format_pattern(const char *name) {
    for (size_t at = 0; at < sizeof FORMATS / sizeof *FORMATS; at++)
        if (strcmp(FORMATS[at][0], name) == 0) return FORMATS[at][1];
    unenforceable("'format: %s' is not supported here", name);
}

static const char *times(Bounds count) {
    return formatted("{%d,%s}", count.least, count.most < 0 ? "" : formatted("%d", count.most));
}

const char *quick_string_lexeme(const Case *self, const char *closing) {
    bool is_plain = !case_each(self, "format").count && !case_each(self, "pattern").count;
    if (!is_plain || !strchr(closing, '<') || !string_lexeme(self, closing)) return NULL;
    return formatted("/[^<]%s/", times(case_bounds(self, "Length")));
}

const char *string_lexeme(const Case *self, const char *closing) {
    Bounds length = case_bounds(self, "Length");
    Json formats = case_each(self, "format"), patterns = case_each(self, "pattern");
    if (length.most >= 0 && length.most < length.least) return NULL;
    Bytes lexeme = {0};
    add_regex(&lexeme, formatted("(?s:.)%s", times(length)));
    for EACH_ITEM(name, &formats) add_regex(&lexeme, format_pattern(name->string));
    for EACH_ITEM(pattern, &patterns) add_regex(&lexeme, searching(pattern->string));
    int start = strspn(closing, " \t\r\n"), end = strlen(closing);
    while (end > start && strchr(" \t\r\n", closing[end - 1])) end--;
    const char *ending = start < end ? formatted("%.*s", end - start, closing + start) : closing;
    return formatted("%s~(/" ANY "/ %s /" ANY "/)", lexeme.items, quoted(ending));
}
