"""When a session takes finished work to Redis."""

import asyncio

from forebay.session.news import News


async def test_long_work_just_after_a_call_waits_a_moment_and_anything_else_does_not():
    news = News()
    news.set_after_work(100)
    assert news.is_set()

    news.clear()
    news.set_after_work(100)
    assert not news.is_set()
    await asyncio.wait_for(news.wait(), 5)

    news.clear()
    news.set_after_work(100)
    news.set_after_work(0)
    assert news.is_set()
