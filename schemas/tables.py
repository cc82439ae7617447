"""The Parquet tables of a run.

`docs/tables.md` is made from the `#:` comments. A column with none means what it does in the first
table that has it.
"""

import pyarrow as pa

TEXT, COUNT, FLAG = pa.string(), pa.int64(), pa.bool_()
TIME = pa.timestamp("us", tz="UTC")
TEXTS = pa.list_(TEXT)


def layout(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(list(columns.items()))


#: One row for each signed object, and for each record that is neither that nor evidence. A value
#: that is copied from a receipt can be believed only where `integrity` is `valid`.
RECEIPTS = layout(
    #: The row's key. It is unique in a run, and the same in later runs while the record stays in
    #: its place.
    record_id=TEXT,
    #: The file or object that holds the record.
    archive=TEXT,
    #: The member of a tar or zip file, or the table of an SQLite file.
    member=TEXT,
    #: The record's line, element or row, from 1.
    position=COUNT,
    #: Which of the objects in that record this is, from 0.
    slot=COUNT,
    #: Where in its record the object lay, if it was found inside one. It is a JSON pointer, in
    #: which `@N` is byte N of a text.
    within=TEXT,
    #: The receipt's id. Each format's page says where that comes from. Null for a record that is
    #: no receipt.
    receipt_id=TEXT,
    #: The kind of receipt. Null for a record that is no receipt.
    profile=TEXT,
    #: The policy's name for the issuer of the key. Null if the key is unknown.
    issuer=TEXT,
    #: The issuer that the receipt itself names.
    declared_issuer=TEXT,
    #: The id of the signing key.
    key_id=TEXT,
    #: The signature's algorithm.
    algorithm=TEXT,
    #: The time that the receipt claims.
    signed_at=TIME,
    #: The kind of time that decided the key's status: `signed`, `unsigned` or `witnessed`.
    time_source=TEXT,
    #: The digest of the record's bytes, less the white space around them.
    record_sha256=TEXT,
    #: The digest of the signed content. Copies of a receipt share it.
    signed_sha256=TEXT,
    #: When one of your runs first saw this content with a signature that verifies.
    first_seen_at=TIME,
    #: Whether a trusted key signed it and it is unchanged: `valid`, `invalid` or `unknown`.
    integrity=TEXT,
    #: The code that decided `integrity`.
    reason=TEXT,
    #: The verdict in the issuer's own words, which ignores your key history.
    native_verdict=TEXT,
    #: Whether retained evidence, such as an output, is what the receipt signs for. This and the
    #: next four claims are `pass`, `fail` or `unknown`, or null where the format has no such claim.
    binding=TEXT,
    #: Whether the action was within its mandate, or the key may sign for it.
    authority=TEXT,
    #: Whether a witness saw the receipt's digest on a blockchain.
    anchor=TEXT,
    #: Whether a witness confirms that the action or payment succeeded.
    outcome=TEXT,
    #: Whether the receipt rightly follows the one before it in its chain.
    chain=TEXT,
    #: The kinds of evidence that were lacking.
    unresolved_evidence=TEXTS,
    #: What the issuer says that the receipt does not establish.
    limits=TEXTS,
    #: The issuer's verdict on the calculation that it signs, where the receipt is valid.
    verdict=TEXT,
    #: What that verdict covers, where the receipt is valid.
    validation_scope=TEXT,
    #: Who acted. Where a format leaves them open, `[issuers.fields]` points at this and the next six.
    agent=TEXT,
    #: The tool, action or resource that was used.
    tool=TEXT,
    #: The amount as the receipt states it, in exact text.
    amount=TEXT,
    #: The currency or token of `amount`.
    asset=TEXT,
    #: The receipt's own name for its payment, such as a transaction hash.
    payment_reference=TEXT,
    #: The gateway's decision, in the receipt's words, such as `allow`.
    decision=TEXT,
    #: How the action ended, in the receipt's words.
    claimed_outcome=TEXT,
    #: The id of the chain, where the format's chains have one.
    chain_id=TEXT,
    #: The receipt's number in its chain.
    sequence=COUNT,
    #: The synthesis or transaction that the record belongs to.
    event_id=TEXT,
    #: The id of the mandate, or the digest of the policy, that the action was under.
    mandate_id=TEXT,
    #: The digest of the output that the receipt signs for.
    output_hash=TEXT,
    #: The root of a proof's batch.
    anchor_root=TEXT,
    #: The blockchain transaction that the record names. It is not signed.
    anchor_tx=TEXT,
    #: The time of the earliest anchor witness.
    anchored_at=TIME,
)
#: One row for every check of every receipt, passes too. Evidence has rows for its problems, and for
#: a few notes.
FINDINGS = layout(
    #: The row of `receipts` or `evidence` that this is about.
    record_id=TEXT,
    receipt_id=TEXT,
    #: The claim that the check belongs to, such as `integrity` or `binding`. It is `store` for a
    #: check across records.
    claim=TEXT,
    #: The check, such as `signature` or `key_status`.
    check=TEXT,
    #: `pass`, `fail` or `unknown`.
    result=TEXT,
    #: The finding's stable name, from docs/codes.md.
    code=TEXT,
    #: What was found, in a sentence.
    detail=TEXT,
    #: A JSON pointer to the member concerned.
    field=TEXT,
    #: The rule or setting that was applied.
    rule=TEXT,
)
#: One row for each piece of evidence, whether or not a receipt was found for it.
EVIDENCE = layout(
    record_id=TEXT,
    archive=TEXT,
    member=TEXT,
    position=COUNT,
    slot=COUNT,
    within=TEXT,
    #: The kind of evidence, such as `output` or `request`.
    kind=TEXT,
    #: `matched` with a receipt, `unmatched`, or `unusable` because it is malformed or not trusted.
    status=TEXT,
    #: The code of its worst problem.
    reason=TEXT,
    #: The receipt that it names.
    receipt_id=TEXT,
    #: Its own id, if it has one, as a mandate does.
    source_id=TEXT,
    event_id=TEXT,
    issuer=TEXT,
    key_id=TEXT,
    record_sha256=TEXT,
    #: The digest of its content.
    signed_sha256=TEXT,
    first_seen_at=TIME,
    #: The output hash of each step, in the leaves of a run of several steps.
    steps=TEXTS,
)
#: One row for each chain of receipts. See docs/chains.md.
CHAINS = layout(
    #: The kind of chain.
    profile=TEXT,
    issuer=TEXT,
    declared_issuer=TEXT,
    chain_id=TEXT,
    #: How many different records of it the store holds.
    length=COUNT,
    #: The number of the first of those.
    first_sequence=COUNT,
    #: The number of the last.
    last_sequence=COUNT,
    #: The time of the first.
    started_at=TIME,
    #: The time of the last.
    ended_at=TIME,
    #: The hash of the last.
    head=TEXT,
    #: The id of the last.
    head_receipt_id=TEXT,
    #: `open`, `truncated`, or the format's own word for a closed chain, such as `complete`.
    ending=TEXT,
    #: `pass` if it is whole, valid and closed, `fail` if it is broken, and otherwise `unknown`.
    result=TEXT,
    #: The number of failures in it.
    breaks=COUNT,
    #: The first failure, or else why the result is unknown.
    code=TEXT,
    #: That finding in a sentence.
    detail=TEXT,
    #: The receipt at which it shows.
    receipt_id=TEXT,
)
#: One row for each file, and for each member of one that was not read. The totals tie: `records`
#: is the number of the file's rows with `slot` 0 in `receipts` and `evidence`, plus its `chatter`.
ARCHIVES = layout(
    #: The file's address. A member is written `archive!member`.
    archive=TEXT,
    #: The digest of the file as it is stored.
    sha256=TEXT,
    #: Its size as it is stored.
    bytes=COUNT,
    #: The lines, values or rows that were read from it.
    records=COUNT,
    #: `read`, `reused` from the run before, `damaged`, `unreadable`, `skipped` or `excluded`.
    #: A member whose last record is cut off is `unfinished`.
    status=TEXT,
    #: Why it was not read in full.
    detail=TEXT,
    #: Its rows in `receipts`.
    receipts=COUNT,
    #: Its rows in `evidence`.
    evidence=COUNT,
    #: The lines of a log that hold no receipt, and so have no row.
    chatter=COUNT,
    #: Internal: what the next run needs to reuse the file.
    state=TEXT,
)
#: One row for each difference from earlier runs. A loss is listed for as long as it lasts. See
#: docs/history.md.
CHANGES = layout(
    #: The receipt or evidence that changed.
    receipt_id=TEXT,
    #: `missing`, `rewritten`, `anchored`, `verdict`, or the name of another claim that moved.
    change=TEXT,
    #: The earlier result or, for a loss, the digest and time of what is gone.
    before=TEXT,
    #: The result now or, for a rewrite, what stands in its place.
    after=TEXT,
    profile=TEXT,
    archive=TEXT,
    key_id=TEXT,
    #: The code behind the new result.
    reason=TEXT,
    rule=TEXT,
    #: When a run first found the change.
    since=TIME,
)
#: One row for each thing that needs attention: a failed finding, an unknown one that is more than
#: mere absence, an earlier failure that is still open, a loss, or a file that was not audited.
#: Those with no waiver set the exit code.
EXCEPTIONS = layout(
    #: The row of `receipts` or `evidence`. Null for a loss, and for what concerns a whole file.
    record_id=TEXT,
    receipt_id=TEXT,
    profile=TEXT,
    issuer=TEXT,
    key_id=TEXT,
    archive=TEXT,
    signed_at=TIME,
    first_seen_at=TIME,
    agent=TEXT,
    amount=TEXT,
    asset=TEXT,
    #: What the exception is known by from run to run, with its code. Most often it is
    #: `signed_sha256`.
    subject=TEXT,
    claim=TEXT,
    check=TEXT,
    #: `fail` or `unknown`.
    result=TEXT,
    code=TEXT,
    detail=TEXT,
    #: No alert has been delivered for it yet, and it is not waived.
    new=FLAG,
    #: When a run first raised it.
    first_reported_at=TIME,
    #: The reason given by the waiver that covers it. Null while it is open.
    waiver=TEXT,
    #: When that waiver expires.
    waived_until=TIME,
    #: When that waiver first covered it.
    waived_at=TIME,
    #: The waiver's `owner`.
    owner=TEXT,
    #: The waiver's `approver`.
    approver=TEXT,
    #: The waiver's `ticket`.
    ticket=TEXT,
)
_ENDING = layout(
    #: When a run first found that it had ended.
    closed_at=TIME,
    #: How it ended: `repaired`, `restored`, `removed`, `expired` or `accepted`.
    closed_as=TEXT,
)
#: One row for each exception that has ended. It has the columns of `exceptions`, and two more.
CLOSED = pa.schema([*EXCEPTIONS, *_ENDING])
#: One row for each version of each receipt and piece of evidence that runs have seen. The next run
#: is compared with it.
HISTORY = layout(
    #: The kind of receipt or evidence.
    profile=TEXT,
    #: Its id or, for evidence that has none, that of its event.
    receipt_id=TEXT,
    signed_sha256=TEXT,
    signed_at=TIME,
    #: Internal: a digest of its unsigned members.
    unsigned=TEXT,
    anchor_tx=TEXT,
    #: Internal: the digest of the record's bytes, while its signature has not verified.
    unverified_record=TEXT,
    archive=TEXT,
    key_id=TEXT,
    agent=TEXT,
    amount=TEXT,
    asset=TEXT,
    #: Internal: for evidence, the time of the newest valid receipt that rested on it.
    rests_at=TIME,
    #: Internal: for evidence that says so, the time after which no receipt can rest on it.
    valid_until=TIME,
    #: `present`, `unread`, `missing`, `rewritten`, `expired`, or `superseded` if it went and was
    #: not owed.
    state=TEXT,
    #: When it came to be in that state.
    since=TIME,
    #: Internal: it has verified, so its absence is a failure.
    owed=FLAG,
    issuer=TEXT,
    #: Internal: the fingerprint of the key that verified it.
    key_sha256=TEXT,
    #: Internal: that key counted by a handover, and not as a key of the policy.
    adopted=FLAG,
    #: Internal: 1 once the record no longer calls its anchor pending.
    anchoring=pa.int8(),
    integrity=TEXT,
    binding=TEXT,
    authority=TEXT,
    anchor=TEXT,
    outcome=TEXT,
    chain=TEXT,
    first_seen_at=TIME,
    #: When a run first saw it, whether or not it verified then.
    appeared_at=TIME,
    #: Internal: the time of the last run that did not have it yet.
    absent_at=TIME,
    #: The other archives that hold it.
    copies=TEXTS,
    #: Internal: its failures that are still open, and the checks that lack a record, in JSON.
    failures=TEXT,
)
#: One row for each line of the policy's witness files. See docs/witnesses.md.
WITNESSES = layout(
    #: The kind of line.
    witness=TEXT,
    #: The digest of an anchor, or the receipt id of an outcome.
    subject=TEXT,
    #: When the digest was anchored.
    time=TIME,
    #: The blockchain transaction.
    tx_hash=TEXT,
    #: The blockchain's number.
    chain_id=COUNT,
    #: The address of the contract that took the digest.
    contract=TEXT,
    #: The whole line.
    text=TEXT,
)

TABLES = {
    "receipts": RECEIPTS,
    "findings": FINDINGS,
    "evidence": EVIDENCE,
    "chains": CHAINS,
    "archives": ARCHIVES,
    "changes": CHANGES,
    "exceptions": EXCEPTIONS,
    "closed": CLOSED,
    "history": HISTORY,
    "witnesses": WITNESSES,
}
