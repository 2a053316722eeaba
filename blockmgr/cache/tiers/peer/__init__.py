"""The tier of blocks that other managers hold.

The registry says who is there (`membership`). The oldest of them also keep a directory of who may hold which key
(`directory`), which each manager keeps up to date for its own blocks (`announcer`). A lookup asks the directory, and
then the few managers that it names (`lookup`). A load leases blocks from their holder (`server`), and copies
them (`tier`).

Managers with the same layers and heads form one fleet, with one directory (`members`). What its own fleet lacks, a
manager looks for in those of other splits, and a block may then come in parts, from several holders.

A prefiller can also lend one request's blocks from the engine's own memory (`handoff`).
"""
